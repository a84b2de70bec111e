// A group's replies as cards, for rollouts and for held-out prompts alike.

import { advantagesOf, advantageText, episode, turnCount, turnTable } from "./episode.js";
import { button, el, marked, number, plural } from "./page.js";

const hasFailed = (reply) => reply.completion == null;
const isTryOf = (reply, other) =>
  hasFailed(other) && !hasFailed(reply) && other.episode != null && other.episode === reply.episode;

/**
 * A card for each episode, with its failed tries in it. Tries that led to none have their own.
 * `mean` is the reward to compare with, and `tokens(reply)` may give a body in place of the text.
 */
export function replyCards(replies, mean, wanted, tokens = () => null) {
  const card = (reply) => {
    if (hasFailed(reply)) return failureCard(reply, wanted);
    const tries = replies.filter((other) => isTryOf(reply, other));
    const coloured = tokens(reply);
    return replyCard(reply, mean, [
      tries.map((each, i) => failedTry(each, i, wanted)),
      coloured ? [turnTable(reply), coloured] : episode(reply, wanted),
    ]);
  };
  return replies.filter((other) => !replies.some((reply) => isTryOf(reply, other))).map(card);
}

function failureCard(reply, wanted) {
  const title = reply.tokens == null ? "Failed" : `Failed try, ${plural(reply.tokens, "token")}`;
  const whose = reply.episode != null && el("span.muted", `of episode ${reply.episode + 1}`);
  return el(
    "article.worse",
    el("div.facts", el("b", title), whose),
    el("pre", marked(reply.reason, wanted)),
    episode(reply, wanted),
  );
}

function failedTry(reply, i, wanted) {
  const title = `Try ${i + 1} failed after ${plural(reply.tokens, "token")}: `;
  const body = reply.turns.length ? episode(reply, wanted) : "It had taken no turn.";
  return el("details.try", el("summary", title, marked(reply.reason, wanted)), el("div", body));
}

/** It is edged by how its reward compares with `mean`. */
function replyCard(reply, mean, body) {
  const [turns, advantages] = [turnCount(reply), new Set(advantagesOf(reply))];
  const parts = Object.entries(reply.rewards ?? {});
  const facts = [plural(reply.tokens, "token")];
  if (turns > 1) facts.unshift(plural(turns, "turn"));
  else if (reply.turn_agents) facts.unshift(reply.turn_agents[0]);
  if (reply.truncated) facts.push("truncated");
  if (parts.length > 1) facts.push(...parts.map(([name, value]) => `${name} ${number(value)}`));
  const by = reply.reward - mean;
  const side = Math.abs(by) < 1e-9 ? "" : by > 0 ? ".better" : ".worse";
  const resize = ({ target }) => {
    const isLarge = target.closest("article").classList.toggle("large");
    target.textContent = isLarge ? "Shrink" : "Enlarge";
  };
  return el(
    `article${side}${turns > 1 ? ".long" : ""}`,
    el(
      "div.facts",
      el("b", `Reward ${number(reply.reward)}`),
      advantages.size === 1 && advantageText(...advantages),
      button("button.quiet", resize, "Enlarge"),
    ),
    el("p.muted", facts.join(" · ")),
    body,
  );
}

/** What has failed has no reward, and comes last. */
export const bestFirst = (replies) =>
  replies.toSorted((a, b) => (a.reward == null) - (b.reward == null) || b.reward - a.reward);
