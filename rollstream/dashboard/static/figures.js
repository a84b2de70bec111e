// The latest figures, and where the learner's time goes.

import { count, el, fill, number, percent, plural, styled, versions } from "./page.js";
import { seconds } from "./status.js";
import { isZoomed } from "./view.js";

const TIME = {
  wait: "waiting for rollouts",
  train: "training",
  publish: "publishing",
  checkpoint: "checkpoints",
  eval: "evaluation",
};

function tile(label, value, ...notes) {
  const figure = Object.assign(el("b", number(value)), { title: value ?? "" });
  const lines = notes.filter(Boolean).map((note) => el("span.muted", note));
  return el("div.card", el("span.muted", label), figure, lines);
}

export function showFigures({ train, eval: heldOut }) {
  const last = (name) => train.series[name]?.last;
  const having = (name, text) => last(name) != null && text(last(name));
  const reward = train.series.reward_mean;
  fill(
    "tiles",
    tile(
      "Reward",
      reward?.last,
      reward && `at step ${count(reward.last_step)}`,
      reward?.first_step < reward?.last_step &&
        `from ${number(reward.first)} at step ${count(reward.first_step)}`,
    ),
    heldOutTile(heldOut.series),
    tile(
      "Tokens per reply",
      last("reply_tokens_mean"),
      having("truncated_share", (share) => `${percent(share)} truncated`),
    ),
    tile(
      "Mean staleness",
      last("staleness_mean"),
      having("staleness_max", (oldest) => `at most ${count(oldest)}`),
    ),
    tile(
      "Trained tokens per second",
      last("tokens_per_second"),
      having("step_seconds", (value) => `${seconds(value)} a step`),
    ),
  );
  showTime(train);
}

function heldOutTile(series) {
  if (!series.step) return tile("Held-out reward");
  // An evaluation whose prompts all failed has no reward, and an earlier one's is not its own.
  const at = (end, name) =>
    series[name]?.[`${end}_step`] === series.step[`${end}_step`] ? series[name][end] : null;
  const weights = (end) => versions(at(end, "version_min"), at(end, "version_max"));
  const [error, prompts, failed] = ["reward_stderr", "prompts", "failed"].map((n) => at("last", n));
  const facts = [error != null && `± ${number(Number(error.toPrecision(2)))}`, weights("last")];
  const [before, now] = [at("first", "reward_mean"), at("last", "reward_mean")];
  const errors = [at("first", "reward_stderr"), error];
  const hasChange = series.step.first < series.step.last && before != null && now != null;
  return tile(
    "Held-out reward",
    now,
    facts.filter(Boolean).join(" · "),
    prompts != null && `${plural(prompts, "prompt")}, ${count(failed ?? 0)} failed`,
    hasChange && change(now - before, errors, `from ${number(before)} at ${weights("first")}`),
  );
}

/** An arrow only for a change of more than twice its standard error. */
function change(by, errors, text) {
  if (errors.includes(null)) return text;
  if (Math.abs(by) <= 2 * Math.hypot(...errors)) return `${text}: within the error`;
  return [by > 0 ? el("span.up", "▲ ") : el("span.down", "▼ "), text];
}

function showTime({ series, steps: [first] }) {
  const total = series.step_seconds?.sum;
  const none = isZoomed() ? "The run has no step in this range." : "No step has been trained yet.";
  if (!total) return fill("time", el("p.muted", none));
  const parts = Object.entries(TIME)
    .map(([key, label], i) => ({ label, i, share: (series[`${key}_seconds`]?.sum ?? 0) / total }))
    .filter(({ share }) => share >= 0.005);
  const tinted = (node, i) => styled(node, "--tint", `var(--line-${i})`);
  const width = (share) => styled(el("i"), "width", `${100 * share}%`);
  const key = ({ label, i, share }) => tinted(el("span", `${percent(share)} ${label}`), i);
  fill(
    "time",
    el("div.split", parts.map(({ i, share }) => tinted(width(share), i))),
    el("div.keys", `Steps ${count(first)}–${count(series.step.last)}:`, parts.map(key)),
  );
}
