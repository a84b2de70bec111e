// Several runs: which one the page is about, and the settings in which they differ.

import { byId, choice, count, el, fill, number, styled, table } from "./page.js";
import { describeOrigin, statePill } from "./status.js";
import { setView, view } from "./view.js";

export let runNames = [];
/** For each run, where it began if it is a branch. */
export let origins = [];

export function showComparison(names, statuses, settings) {
  runNames = names;
  origins = statuses.map((status) => status.run.origin);
  if (view.run && !names[view.run]) setView({ run: "" });
  byId("runs").hidden = names.length < 2;
  const head = (name, run) => {
    const choose = () => setView({ run, group: "", evaluations: "" });
    const isChosen = run === Number(view.run ?? 0);
    return styled(choice(`run ${run}`, isChosen, choose, name), "--tint", colourOf(run));
  };
  fill("choices", names.map(head));
  const row = (label, cell) => [label, ...statuses.map(cell)];
  const rows = [
    row("State", statePill),
    row("Step", (status) => count(status.step)),
    row("Reward", (status) => number(status.metrics.reward_mean)),
    ...(origins.some(Boolean) ? [row("Began", ({ run }) => describeOrigin(run.origin))] : []),
    ...Object.entries(settings).map(([key, byRun]) => [el("code", key), ...byRun.map(periods)]),
  ];
  fill("settings", table(["", ...names], rows));
  byId("alike").hidden = Object.keys(settings).length > 0;
}

/** A setting's values in one run, each with the steps that it trained. */
function periods(all) {
  const steps = (since, next) =>
    next ? `${since ? `steps ${count(since)}–` : "until step "}${count(next[0] - 1)}`
      : since > 0 && `from step ${count(since)}`;
  return all.map(([since, value], i) =>
    el(
      "div.period",
      value ? el("code", value) : el("span.muted", "not set"),
      el("span.muted", steps(since, all[i + 1])),
    ),
  );
}

/** Past the six colours of the style sheet, each further one is a golden angle on. */
export function colourOf(i, opacity = 1) {
  const named = getComputedStyle(document.documentElement).getPropertyValue(`--line-${i}`).trim();
  if (!named) return `oklch(0.66 0.14 ${(137.5 * i) % 360} / ${opacity})`;
  return named + Math.round(255 * opacity).toString(16).padStart(2, "0");
}
