// The header, how the run ended, its warnings and the pipeline.

import { byId, count, el, fill, number, pill, prose, table } from "./page.js";

const QUEUE = {
  waiting: "prompts waiting",
  leased: "groups in flight",
  scoring: "being scored",
  logged: "in the log",
};
const NO_SERVER = "No inference server is up, so nothing is sampled until one is.";

/** Of a run that has had one. The learner may still be busy with the groups that it has. */
function lacksServer({ state, servers, processes, step }) {
  const serves = (server) => ["ready", "updating", "asleep"].includes(server.state);
  const isLive = state === "running" || state === "waiting";
  // Supervised training has no processes on a queue, and needs no server.
  return isLive && step > 0 && processes.length > 0 && !servers.some(serves);
}

function stateOf(status) {
  if (status.ending) return status.ending.kind;
  if (status.is_stopping && status.state === "running") return "stopping";
  if (status.state === "stopped" && !status.run.has_started) return "not started";
  return lacksServer(status) ? "no server" : status.state;
}

/** A run that goes on with a warning is not green. */
export function statePill(status) {
  const node = pill(stateOf(status));
  if (node.dataset.kind === "running" && status.warnings.length) node.dataset.kind = "warned";
  return node;
}

function showState({ textContent, dataset }) {
  byId("state").textContent = textContent;
  byId("state").dataset.kind = dataset.kind;
}

export function showGone(error) {
  showState(pill("out of date"));
  document.body.classList.add("stale");
  fill("warnings", el("li", `This page is out of date. ${error.message}`));
}

export const describeOrigin = (origin) =>
  origin && `branch ${origin.name ? `of ${origin.name} ` : ""}from step ${count(origin.step)}`;

export function showStatus(status) {
  const { run, step, ending } = status;
  const state = stateOf(status);
  document.title = `${run.name} · ${ending?.kind ?? `step ${step}`} · Rollstream`;
  document.body.classList.remove("stale");
  fill("name", run.name);
  fill("model", run.model, run.origin && ` · ${describeOrigin(run.origin)}`);
  fill("step", `Step ${count(step)}${run.steps ? ` of ${count(run.steps)}` : ""}`);
  Object.assign(byId("progress"), { hidden: !run.steps, max: run.steps ?? 1, value: step });
  showState(statePill(status));
  showEnding(ending);
  const warnings = status.warnings.filter((text) => !text.startsWith("The run ended with"));
  if (state === "no server") warnings.unshift(NO_SERVER);
  fill("warnings", warnings.map((text) => el("li", prose(text))));
  const advice = state !== "no server" && status.bottleneck;
  fill("bottleneck", advice && [el("span.muted", "Latest steps: "), prose(advice)]);
  fill("waiting", !ending && status.waiting_on && prose(`Now waiting on ${status.waiting_on}`));
  byId("indexing").hidden = !status.indexing;
  showPipeline(ending ? { ...status, processes: [] } : status);
}

function showEnding(ending) {
  byId("ending").hidden = !ending;
  if (!ending) return;
  byId("ending").dataset.kind = ending.kind;
  fill("why", el("h2", `The run has ${ending.kind}`), el("p", prose(ending.why)));
  fill("next", prose(ending.next));
}

function showPipeline({ queue, processes, servers, restarts, step, state }) {
  const stage = (value, label) => el("div", el("b", count(value)), el("span.muted", label));
  const stages = Object.entries(QUEUE).map(([key, label]) => stage(queue[key], label));
  const totals = [stage(queue.enqueued, "enqueued in all"), stage(queue.failed, "failed")];
  if (queue.withdrawn) totals.push(stage(queue.withdrawn, "withdrawn"));
  fill("queue", queue.enqueued > 0 && [el("div.flow", stages), ...totals]);

  const place = (process) => `${process.host}, pid ${process.pid}`;
  const urls = new Set(servers.map((server) => server.url));
  const others = processes.filter((process) => !urls.has(process.url));
  // A server that the syncer has not confirmed is not serving, though its process runs.
  const doing = ({ draining, role }) =>
    draining ? "draining" : role === "server" ? "starting" : "running";
  const rows = [
    ...others.map((process) => [
      process.role,
      pill(doing(process)),
      process.role === "learner" ? count(step) : "",
      place(process),
      prose(process.note),
    ]),
    ...servers.map((server) => [
      "server",
      pill(server.state),
      server.weights ? count(server.weights.label[1]) : "none",
      [server.url, ...processes.filter((each) => each.url === server.url).map(place)].join(", "),
      server.reason || (server.paused ? `last update paused it ${seconds(server.paused)}` : ""),
    ]),
  ];
  if (step && !rows.some(([role]) => role === "server")) {
    rows.push(["server", pill("down"), "", "", ""]);
  }
  const heads = ["Role", "State", "Weight version", "Where", "Note"];
  const none = state === "unknown" ? "Redis does not answer." : "No process is running.";
  fill("processes", processes.length ? table(heads, rows) : el("p.muted", none));

  const again = Object.entries(restarts).filter(([, times]) => times);
  const list = again.map(([name, times]) => `${name} × ${times}`).join(", ");
  fill("restarts", list ? `Restarts: ${list}` : processes.length > 0 && "No restarts.");
}

export const seconds = (value) => `${number(Number(value.toPrecision(3)))} s`;
