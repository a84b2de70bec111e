// One group: its prompt, and its replies side by side, as text or token by token.

import { button, byId, count, el, get, marked, mean, number, pill, prose, styled } from "./page.js";
import { bestFirst, pictures, question, replyCard } from "./replies.js";
import { onView, setView, view } from "./view.js";

// A logprob at or below minus this has the strongest colour.
const SURPRISE = 5;

let requests = 0;
let opened;

export const openedPlace = () => opened;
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
  const choice = (mode) => {
    const choose = () => setView({ colour: mode === "text" ? "" : mode, group: opened });
    return Object.assign(button("button", choose, mode), { ariaPressed: mode === colouring() });
  };
  return el("div.switch", ["text", "logprob", "version"].map(choice));
}

/** With no place, it shows nothing. */
export async function openGroup(place) {
  const mine = ++requests;
  if (!(opened = place)) return byId("group").replaceChildren();
  try {
    const detail = await get("group", { ...parsePlace(place), tokens: colouring() !== "text" });
    if (mine === requests) show(detail);
  } catch (error) {
    if (mine === requests) byId("group").replaceChildren(el("p.empty", error.message));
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
  const hadFocus = byId("group").querySelector(".switch:focus-within");
  const parts = [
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
    question(first, elsewhere, tints && [shown, el("pre", context().join(""))]),
    tints && detail.note && el("p.muted", detail.note),
    tints && legend(first.step, tints),
    el(
      "div.replies",
      replies.map((reply) => replyCard(reply, average, view.text, body(reply))),
    ),
  ];
  byId("group").replaceChildren(...parts.flat().filter(Boolean));
  if (hadFocus) byId("group").querySelector("[aria-pressed=true]")?.focus();
  for (const box of byId("group").querySelectorAll("article, .context")) {
    const found = box.querySelector(".found");
    if (found) box.scrollTop = found.offsetTop - box.clientHeight / 2;
  }
}

onView(["group", "colour"], () => view.group && openGroup(view.group));
if (view.group) openGroup(view.group);
