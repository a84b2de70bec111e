// The curves: which lines each chart has, for one run or for several.

import { Chart, dark, nothingToDraw, showAll } from "./chart.js";
import { byId, count, el, fill, offer, percent, styled } from "./page.js";
import { colourOf, origins, runNames } from "./runs.js";
import { onView, setView, view } from "./view.js";

const AGE = "tokens_by_age/";
// The last of these also counts all older tokens.
const COUNTED_AGES = 64;
const OUTCOMES = { trained: "solid", filtered: "dashed", requeued: "double", failed: "dotted" };
const zoomForm = byId("steps");
const picker = Object.assign(el("select"), { ariaLabel: "Metric" });

let curves;
const own = () => curves[view.run ?? 0];

/** Lines of the chosen run. Each is given as `[label, table, name]`. */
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
  const lines = overlaid([
    ["training", "train", "reward_mean"],
    ["held out", "eval", "reward_mean"],
    ...few(matching("train", bySource)),
    ...few(matching("eval", bySource, (source) => `${source}, held out`)),
  ]);
  const unused = Math.max(...lines.map((line) => line.colour)) + 1;
  return [...lines, ...curves.flatMap((_, run) => rescoredLines(run, unused + 2 * run))];
}

/** The new reward. Where it left replies out, also the old reward of the others. */
function rescoredLines(run, colour) {
  const prefix = curves.length > 1 ? `${runNames[run]}, ` : "";
  const pair = (label, table, colour) => [
    { label: `${prefix}${label}, rescored`, colour, table, name: "new_reward" },
    table.series.unscored?.sum > 0 && {
      label: `${prefix}${label}, the same replies before`,
      name: "old_reward",
      stroke: "dotted",
      colour,
      table,
    },
  ];
  const { rescored, rescored_eval: heldOut } = curves[run];
  const lines = [...pair("training", rescored, colour), ...pair("held out", heldOut, colour + 1)];
  return lines.filter(Boolean);
}

const flippedLines = () => overlaid([["share", "rescored", "flipped_share"]]);

/** With several runs a stroke stands for an outcome, and those that never came are left out. */
function groupLines() {
  const outcomes = Object.keys(OUTCOMES);
  const counted = (outcome) => [outcome, "train", `${outcome}_groups`];
  if (curves.length === 1) return ofOneRun(outcomes.map(counted));
  const line = (run, outcome) => ({
    label: `${runNames[run]}, ${outcome}`,
    colour: run,
    stroke: OUTCOMES[outcome],
    table: curves[run].train,
    name: `${outcome}_groups`,
  });
  return curves
    .flatMap((_, run) => outcomes.map((outcome) => line(run, outcome)))
    .filter(({ table, name }) => table.series[name]?.sum > 0);
}

/** Where each branch began, and where each rescoring parts from the run's own reward. */
function marks() {
  return curves.flatMap(({ rescoring }, run) => {
    const prefix = curves.length > 1 ? `${runNames[run]}: ` : "";
    const mark = (step, what) =>
      step == null ? [] : { step, colour: run, label: `${prefix}${what} step ${count(step)}` };
    const origin = mark(origins[run]?.step, "branch from");
    return [origin, mark(rescoring?.parts_at, "rewards part at")].flat();
  });
}

function offerMetrics() {
  const hidden = (name) => name === "step" || name === "time" || name.startsWith(AGE);
  const namesIn = (run, file) =>
    Object.keys(run[file].series)
      .filter((name) => !hidden(name))
      .map((name) => `${file}/${name}`);
  const names = curves.flatMap((run) => [...namesIn(run, "train"), ...namesIn(run, "eval")]);
  const metric = view.metric ?? "train/loss";
  offer(picker, [...names, metric].sort());
  picker.value = metric;
}

function pickedLine() {
  const [file, ...name] = picker.value.split("/");
  return overlaid([[name.at(-1), file === "eval" ? file : "train", name.join("/")]]);
}

function tokensByAge({ train: { series } }) {
  const tokens = [];
  while (series[AGE + tokens.length]) tokens.push(series[AGE + tokens.length].sum);
  return tokens;
}

/** For each range of ages, a bar for each run. */
function drawAges() {
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const runs = curves.map((each, run) => ({ run, tokens: tokensByAge(each) }));
  const trained = runs.filter(({ tokens }) => sum(tokens));
  if (!trained.length) return fill("ages", nothingToDraw());
  const ages = Math.max(...trained.map(({ tokens }) => tokens.length));
  const width = Math.ceil(ages / 9);
  const ranges = [];
  for (let age = 0; age < ages; age += width) {
    const shares = trained.map(({ tokens }) => sum(tokens.slice(age, age + width)) / sum(tokens));
    ranges.push({ shares, label: width > 1 ? `${age}–${age + width - 1}` : `${age}` });
  }
  if (ages === COUNTED_AGES) ranges.at(-1).label = `${(ranges.length - 1) * width}+`;
  const most = Math.max(...ranges.flatMap(({ shares }) => shares));
  const tinted = (node, { run }) => styled(node, "--tint", colourOf(run));
  const bar = (share, i) => {
    const title = `${runNames[trained[i].run]}: ${percent(share)}`;
    const node = tinted(Object.assign(el("i"), { title }), trained[i]);
    return styled(node, "height", `${(96 * share) / most}px`);
  };
  const range = ({ shares, label }) =>
    el("div", shares.length === 1 && percent(shares[0]), el("span", shares.map(bar)), label);
  const key = (each) => tinted(el("span", runNames[each.run]), each);
  fill(
    "ages",
    el("div.bars", ranges.map(range)),
    el("div.keys", "Trained tokens by age in versions", curves.length > 1 && trained.map(key)),
  );
}

const card = (...children) => byId("charts").appendChild(el("div.card", children));
const small = (title, lines) => new Chart(card(), title, 140, lines, marks);
const plain = (title, label, name) => small(title, () => overlaid([[label, "train", name]]));

const charts = [
  new Chart(byId("reward"), "Reward", 356, rewardLines, marks),
  new Chart(byId("flipped"), "Replies whose advantage changes sign", 220, flippedLines, marks),
  plain("Reply length", "tokens", "reply_tokens_mean"),
  plain("Entropy", "nats", "entropy"),
  plain("Logprob gap", "learner to sampler", "logprob_gap"),
];
card(el("h2", "Staleness"), Object.assign(el("div"), { id: "ages" }));
charts.push(
  plain("Throughput", "trained tokens/s", "tokens_per_second"),
  small("Groups a step", groupLines),
  plain("Gradient norm", "before clipping", "grad_norm"),
  small(picker, pickedLine),
);

export function drawCharts(fresh = curves) {
  if (!(curves = fresh)) return;
  offerMetrics();
  for (const chart of charts) chart.draw();
  drawAges();
}

/** Only once the curves are drawn, so that it never names other steps than they show. */
export function showZoom() {
  const [from, to] = [view.from ?? "", view.to ?? ""];
  const text = `Steps ${from || 0}–${to || "last"} · show all`;
  if (byId("zoom").textContent === text) return;
  zoomForm.elements.from.value = from;
  zoomForm.elements.to.value = to;
  Object.assign(byId("zoom"), { hidden: !from && !to, textContent: text });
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
