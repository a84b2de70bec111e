// The curves: which lines each chart has, for one run or for several.

import { Chart, dark, showAll } from "./chart.js";
import { byId, el, fill, offer, percent, styled } from "./page.js";
import { runNames } from "./runs.js";
import { onView, setView, view } from "./view.js";

const AGE = "tokens_by_age/";
// The last of these also counts all older tokens.
const COUNTED_AGES = 64;
const zoomForm = byId("steps");
const picker = Object.assign(el("select"), { ariaLabel: "Metric" });

let curves;
const own = () => curves[view.run ?? 0];

/** Lines of the chosen run. Each is given as `[label, "train" or "eval", name]`. */
const ofOneRun = (lines) =>
  lines.map(([label, file, name], colour) => ({ label, colour, table: own()[file], name }));

/** The same lines of every run, where a colour stands for a run. */
function overlaid(lines) {
  if (curves.length === 1) return ofOneRun(lines);
  const line = (run, [label, file, name], i) => ({
    label: i ? `${runNames[run]}, ${label}` : runNames[run],
    colour: run,
    table: curves[run][file],
    name,
  });
  return curves.flatMap((_, run) => lines.map((each, i) => line(run, each, i)));
}

function matching(file, pattern, label = (name) => name) {
  return Object.keys(own()[file].series)
    .filter((name) => pattern.test(name))
    .map((name) => [label(name.match(pattern)[1]), file, name]);
}

function rewardLines() {
  const bySource = /^sources\/(.*)\/reward_mean$/s;
  const few = (lines) => (curves.length === 1 && lines.length > 1 && lines.length <= 4 ? lines : []);
  return overlaid([
    ["training", "train", "reward_mean"],
    ["held out", "eval", "reward_mean"],
    ...few(matching("train", bySource)),
    ...few(matching("eval", bySource, (source) => `${source}, held out`)),
  ]);
}

function offerMetrics() {
  const hidden = (name) => name === "step" || name === "time" || name.startsWith(AGE);
  const names = curves.flatMap(Object.entries).flatMap(([file, { series }]) =>
    Object.keys(series)
      .filter((name) => !hidden(name))
      .map((name) => `${file}/${name}`),
  );
  const metric = view.metric ?? "train/loss";
  offer(picker, [...names, metric].sort());
  picker.value = metric;
}

function pickedLine() {
  const [file, ...name] = picker.value.split("/");
  return overlaid([[name.at(-1), file === "eval" ? file : "train", name.join("/")]]);
}

function drawAges() {
  const { series } = own().train;
  const tokens = [];
  while (series[AGE + tokens.length]) tokens.push(series[AGE + tokens.length].sum);
  const total = tokens.reduce((a, b) => a + b, 0);
  if (!total) return fill("ages", el("p.empty", "Nothing yet"));
  const width = Math.ceil(tokens.length / 9);
  const bars = [];
  for (let age = 0; age < tokens.length; age += width) {
    const share = tokens.slice(age, age + width).reduce((a, b) => a + b) / total;
    bars.push({ share, label: width > 1 ? `${age}–${age + width - 1}` : `${age}` });
  }
  if (tokens.length === COUNTED_AGES) bars.at(-1).label = `${(bars.length - 1) * width}+`;
  const most = Math.max(...bars.map(({ share }) => share));
  const bar = ({ share, label }) =>
    el("div", percent(share), styled(el("i"), "height", `${(96 * share) / most}px`), label);
  fill("ages", el("div.bars", bars.map(bar)), el("p.muted", "Trained tokens by age in versions"));
}

const card = (...children) => byId("charts").appendChild(el("div.card", children));
const small = (title, lines) => new Chart(card(), title, 140, lines);
const plain = (title, label, name) => small(title, () => overlaid([[label, "train", name]]));

const charts = [
  new Chart(byId("reward"), "Reward", 356, rewardLines),
  plain("Reply length", "tokens", "reply_tokens_mean"),
  plain("Entropy", "nats", "entropy"),
  plain("Logprob gap", "learner to sampler", "logprob_gap"),
];
card(el("h2", "Staleness"), Object.assign(el("div"), { id: "ages" }));
charts.push(
  plain("Throughput", "trained tokens/s", "tokens_per_second"),
  small("Groups a step", () => ofOneRun(matching("train", /^([a-z]+)_groups$/))),
  plain("Gradient norm", "before clipping", "grad_norm"),
  small(picker, pickedLine),
);

export function drawCharts(fresh = curves) {
  if (!(curves = fresh)) return;
  offerMetrics();
  for (const chart of charts) chart.draw();
  drawAges();
}

function showZoom() {
  const [from, to] = [view.from ?? "", view.to ?? ""];
  zoomForm.elements.from.value = from;
  zoomForm.elements.to.value = to;
  byId("zoom").hidden = !from && !to;
  byId("zoom").textContent = `Steps ${from || 0}–${to || "last"} · show all`;
}

zoomForm.onsubmit = (event) => {
  event.preventDefault();
  const step = (name) => zoomForm.elements[name].value && zoomForm.elements[name].valueAsNumber;
  setView({ from: step("from"), to: step("to") });
};
byId("zoom").onclick = showAll;
picker.onchange = () => setView({ metric: picker.value });
dark.onchange = () => drawCharts();
onView(["metric"], drawCharts);
onView(["from", "to"], showZoom);
showZoom();
