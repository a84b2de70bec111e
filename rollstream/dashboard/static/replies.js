// A prompt and its replies as text, for rollouts and for held-out prompts alike.

import { button, el, marked, number, plural } from "./page.js";
import { view } from "./view.js";

/** A link to the image at its full size. */
function picture(hash) {
  const src = `api/image?${new URLSearchParams({ run: view.run ?? 0, hash })}`;
  const image = Object.assign(el("img"), { src, alt: `Image ${hash.slice(0, 8)}` });
  return Object.assign(el("a", image), { href: src, target: "_blank" });
}

export const pictures = (hashes) => hashes.length > 0 && el("div.pictures", hashes.map(picture));

function toolCall({ name, arguments: named }, wanted) {
  const argument = ([key, value]) =>
    el("pre", el("span.muted", marked(key, wanted), ": "), marked(value, wanted));
  return el("div.call", el("b", marked(name, wanted)), Object.entries(named).map(argument));
}

/** `wanted` is a text to mark. A turn that stands alone needs no role. */
export function conversation(turns, wanted) {
  return turns.map(({ role, text, reasoning, calls, images }) => [
    (turns.length > 1 || !["user", "assistant"].includes(role)) && el("span.role", role),
    reasoning && el("pre.muted", marked(reasoning, wanted)),
    pictures(images),
    text && el("pre", marked(text, wanted)),
    calls.map((call) => toolCall(call, wanted)),
  ]);
}

/** The answer has a box of its own, so that a long prompt cannot push it out of sight. */
export function question(reply, wanted, prompt = conversation(reply.prompt_turns, wanted)) {
  const box = (selector, title, body) =>
    Object.assign(el(selector, el("span.role", title), body), { tabIndex: 0 });
  const { answer, answer_text: text } = reply;
  return [
    box("div.context", "prompt", prompt),
    answer != null && box("div.answer", "answer", el("pre", marked(text, wanted))),
  ];
}

/** It is edged by how its reward compares with `mean`. */
export function replyCard(reply, mean, wanted, body = conversation(reply.turns, wanted)) {
  if (reply.completion == null) {
    const title = reply.tokens == null ? "Failed" : `Failed try, ${plural(reply.tokens, "token")}`;
    return el("article.worse", el("b", title), el("pre", marked(reply.reason, wanted)), body);
  }
  const parts = Object.entries(reply.rewards ?? {});
  const facts = [plural(reply.tokens, "token")];
  if (reply.truncated) facts.push("truncated");
  if (parts.length > 1) facts.push(...parts.map(([name, value]) => `${name} ${number(value)}`));
  const by = reply.reward - mean;
  const side = Math.abs(by) < 1e-9 ? "" : by > 0 ? ".better" : ".worse";
  const resize = ({ target }) => {
    const isLarge = target.closest("article").classList.toggle("large");
    target.textContent = isLarge ? "Shrink" : "Enlarge";
  };
  return el(
    `article${side}`,
    el(
      "div.facts",
      el("b", `Reward ${number(reply.reward)}`),
      el("span.muted", facts.join(" · ")),
      button("button.quiet", resize, "Enlarge"),
    ),
    body,
  );
}

/** What has failed has no reward, and comes last. */
export const bestFirst = (replies) =>
  replies.toSorted((a, b) => (a.reward == null) - (b.reward == null) || b.reward - a.reward);
