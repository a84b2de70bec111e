// One group: its prompt, and its replies side by side, as text or token by token.

import { byId, choice, count, el, get, markAcross, marked, mean, number, pill } from "./page.js";
import { prose, replace, revealHits, styled } from "./page.js";
import { pictures, question } from "./messages.js";
import { bestFirst, replyCards } from "./replies.js";
import { chosen, onView, setView, view } from "./view.js";

// A logprob at or below minus this has the strongest colour.
const SURPRISE = 5;
const DECIDING = ["run", "group", "colour", "text", "within"];

/** What was last asked for, and the promise that it is shown. */
let opening = {};

export const placeText = ({ step, offset, task_id }) => `${step}:${offset}:${task_id}`;

export function parsePlace(text) {
  const [step, offset, ...task] = text.split(":");
  return { step, offset, task_id: task.join(":") };
}

const colouring = () => view.colour ?? "text";
const firstSampled = (reply) => Math.max(0, reply.loss_mask.indexOf(1));
const textOf = (reply, i) => reply.token_texts?.[i] ?? `${reply.token_ids[i]} `;

/** A colour for each version in the group, from blue for the newest to red for the oldest. */
function versionTints(replies) {
  const sampled = [...new Set(replies.flatMap((reply) => reply.versions))].filter((v) => v >= 0);
  const hue = (i) => 260 - (235 * i) / Math.max(1, sampled.length - 1);
  const tint = (version, i) => [version, `oklch(${i % 2 ? 0.76 : 0.62} 0.17 ${hue(i)})`];
  return new Map(sampled.sort((a, b) => b - a).map(tint));
}

function tokens(reply, tints) {
  const { token_ids: ids, loss_mask: sampled, logprobs, versions } = reply;
  const starts = new Set(reply.segment_starts);
  const text = el("pre.tokens");
  for (let i = firstSampled(reply); i < sampled.length; i++) {
    if (i && starts.has(i)) text.append(el("hr"));
    const token = text.appendChild(el(sampled[i] ? "mark" : "span.muted", textOf(reply, i)));
    if (!sampled[i]) continue;
    token.title = `id ${ids[i]}, logprob ${number(logprobs[i])}, version ${versions[i]}`;
    if (colouring() === "version") styled(token, "--tint", tints.get(versions[i]));
    else styled(token, "--level", Math.min(1, -logprobs[i] / SURPRISE));
  }
  markAcross([...text.querySelectorAll("mark, span")], view.text);
  return [text, tokenReader(text)];
}

/** A line with the values of the token that was clicked, or reached with the arrow keys. */
function tokenReader(text) {
  const line = el("p.muted.values", "Click a token, or use ← and →, for its values.");
  const marks = [...text.querySelectorAll("mark")];
  let at = -1;
  const pick = (i) => {
    if (!marks[i]) return;
    marks[at]?.classList.remove("picked");
    marks[(at = i)].classList.add("picked");
    marks[i].scrollIntoView({ block: "nearest" });
    line.textContent = marks[i].title;
  };
  text.tabIndex = 0;
  text.onclick = ({ target }) => pick(marks.indexOf(target));
  text.onkeydown = ({ key }) => pick(at + { ArrowLeft: -1, ArrowRight: 1 }[key]);
  return Object.assign(line, { ariaLive: "polite" });
}

function legend(step, tints) {
  if (colouring() !== "version") {
    return el("div.keys", "logprob 0", el("i.ramp"), `−${SURPRISE} or less`);
  }
  const key = ([version, tint]) =>
    styled(el("span", `version ${version}, age ${step - 1 - version}`), "--tint", tint);
  return el("div.keys", [...tints].map(key));
}

function switches() {
  const switchTo = (mode) => {
    const choose = () => setView({ colour: mode === "text" ? "" : mode });
    return choice(mode, mode === colouring(), choose, mode);
  };
  return el("fieldset.switch", ["text", "logprob", "version"].map(switchTo));
}

/** Shows the group that the address names, if any. */
export function openGroup() {
  const key = JSON.stringify(chosen(DECIDING));
  if (key !== opening.key) opening = { key, shown: load(key) };
  return opening.shown;
}

async function load(key) {
  if (!view.group) return replace("group");
  try {
    const detail = await get("group", { ...parsePlace(view.group), tokens: colouring() !== "text" });
    if (key === opening.key) show(detail);
  } catch (error) {
    if (key !== opening.key) return;
    opening = {};
    replace("group", el("p.empty", error.message));
  }
}

function show(detail) {
  const replies = bestFirst(detail.replies);
  const [first] = replies;
  const average = mean(replies.flatMap((reply) => reply.reward ?? []));
  const tints = first.token_ids && versionTints(replies);
  const context = () => Array.from({ length: firstSampled(first) }, (_, i) => textOf(first, i));
  const body = (reply) => reply.token_ids && tokens(reply, tints);
  const shown = pictures(first.prompt_turns.flatMap((turn) => turn.images));
  const hint = first.completion != null && prose('`run.save_rollouts = "tokens"` adds colours');
  const elsewhere = view.within ? "" : view.text;
  replace(
    "group",
    el(
      "div.facts",
      pill(first.outcome),
      el(
        "span.muted",
        `step ${count(first.step)} · ${first.source} · task `,
        marked(first.task_id, elsewhere),
      ),
      first.has_tokens ? switches() : el("span.muted.hint", hint),
    ),
    question(first, elsewhere, tints && [shown, el("pre", marked(context().join(""), elsewhere))]),
    tints && detail.note && el("p.muted", detail.note),
    tints && legend(first.step, tints),
    el("div.replies", replyCards(replies, average, view.text, body)),
  );
  revealHits(byId("group"));
}

onView(DECIDING, openGroup);
