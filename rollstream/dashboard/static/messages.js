// Messages as text. `wanted` is always a text to mark in them.

import { el, marked } from "./page.js";
import { view } from "./view.js";

const ROLES = { inserted: "inserted by the workflow, not written by the model" };

/** A link to the image at its full size. */
function picture(hash) {
  const src = `api/image?${new URLSearchParams({ run: view.run ?? 0, hash })}`;
  const image = Object.assign(el("img"), { src, alt: `Image ${hash.slice(0, 8)}` });
  return Object.assign(el("a", image), { href: src, target: "_blank" });
}

export const pictures = (hashes) => hashes.length > 0 && el("div.pictures", hashes.map(picture));

/** What stands for a text in which there is nothing to see. */
export const blank = (text) => (text ? "Only white space" : "Empty");

function toolCall({ name, arguments: named }, wanted) {
  const argument = ([key, value]) =>
    el("pre", el("span.muted", marked(key, wanted), ": "), marked(value, wanted));
  return el("div.call", el("b", marked(name, wanted)), Object.entries(named).map(argument));
}

export function message({ role, text, reasoning, calls, images }, wanted, hasRole = true) {
  const isBlank = !(text.trim() || reasoning || calls.length || images.length);
  return el(
    "div.message",
    hasRole && el("span.role", Object.hasOwn(ROLES, role) ? ROLES[role] : role),
    reasoning && el("pre.muted", marked(reasoning, wanted)),
    pictures(images),
    isBlank ? el("span.muted.blank", blank(text)) : text && el("pre", marked(text, wanted)),
    calls.map((call) => toolCall(call, wanted)),
  );
}

/** A message that stands alone needs no role. */
export function conversation(messages, wanted) {
  const hasRole = ({ role }) => messages.length > 1 || !["user", "assistant"].includes(role);
  return messages.map((each) => message(each, wanted, hasRole(each)));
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
