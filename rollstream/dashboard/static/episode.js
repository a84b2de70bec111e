// An episode turn by turn: whose each was, what it earned, and which earlier turn it went on from.

import { conversation, message } from "./messages.js";
import { el, marked, number, plural, signed, table } from "./page.js";

const repliesIn = (reply) => reply.turns.filter(({ turn }) => turn != null);

/** One value may stand for all turns. A function of the user's gave `advantages`. */
export const advantagesOf = (reply) => reply.turn_advantages ?? reply.advantages ?? [];

export function turnCount(reply) {
  const lists = [reply.turn_rewards, reply.turn_agents, advantagesOf(reply), repliesIn(reply)];
  return Math.max(...lists.map((list) => list?.length ?? 0));
}

function factsOf(reply, turn) {
  const advantages = advantagesOf(reply);
  return {
    agent: reply.turn_agents?.[turn],
    reward: reply.turn_rewards?.[turn],
    advantage: advantages.length === 1 ? advantages[0] : advantages[turn],
    tokens: reply.turn_tokens?.[turn],
  };
}

export const advantageText = (value) =>
  el(`span.${value > 0 ? "up" : value < 0 ? "down" : "muted"}`, `advantage ${signed(value)}`);

function heading(reply, turn) {
  const { agent, reward, advantage, tokens } = factsOf(reply, turn);
  return el(
    "div.facts",
    el("strong", `Turn ${turn + 1}`),
    agent && el("span.pill", agent),
    reward != null && el("span", `reward ${number(reward)}`),
    advantage != null && advantageText(advantage),
    tokens != null && el("span.muted", plural(tokens, "token")),
  );
}

/** The same facts, for where they cannot stand beside each turn's text. */
export function turnTable(reply) {
  const turns = Array.from({ length: turnCount(reply) }, (_, turn) => factsOf(reply, turn));
  const texts = { agent: String, reward: number, advantage: signed };
  const known = Object.keys(texts).filter((name) => turns.some((facts) => facts[name] != null));
  const row = (facts, turn) => [`${turn + 1}`, ...known.map((name) => texts[name](facts[name]))];
  const hasFacts = turns.length > 1 && known.length > 0;
  return hasFacts && el("div.table.by-turn", table(["turn", ...known], turns.map(row)));
}

/** Each turn's conversation as indices of messages, and the last turn that it holds whole, or -1. */
function lineage(contexts) {
  const turns = [];
  for (const [follows, kept, added] of contexts) {
    const path = [...(kept ? turns[follows].path.slice(0, kept) : []), ...added];
    let base = kept ? follows : -1;
    while (base >= 0 && turns[base].path.length > kept) base = turns[base].base;
    turns.push({ path, base, kept });
  }
  return turns;
}

/** For a turn that does not simply go on from the one before: how it began, and all that it saw. */
function fork(turns, turn, messages) {
  const { path, base, kept } = turns[turn];
  if (base === turn - 1) return null;
  const seen = path.slice(0, -1).map((index) => messages.get(index));
  const later = seen.slice(turns[base]?.path.length ?? 0);
  let how = kept ? "Branches from the prompt" : "Begins a new context";
  if (later.some((each) => each.turn != null || each.role === "inserted")) {
    how = "Its history was rewritten";
  } else if (base >= 0) {
    const hasSibling = turns.slice(0, turn).some((other) => other.base === base);
    how = `${hasSibling ? "Branches from" : "Continues"} turn ${base + 1}`;
  }
  const details = el("details.fork", el("summary", how));
  const show = () => details.append(el("div", seen.map((each) => message(each))));
  details.addEventListener("toggle", show, { once: true });
  return details;
}

/** A reply's tool calls are shown as they were parsed. This has the model's own markup. */
function asWritten(reply, turn, wanted) {
  const text = reply.written?.[turn];
  return text && el("details.written", el("summary", "As written"), el("pre", marked(text, wanted)));
}

export function episode(reply, wanted) {
  const count = turnCount(reply);
  if (count <= 1) return [conversation(reply.turns, wanted), asWritten(reply, 0, wanted)];
  // Earlier releases saved only the last turn's conversation, which may lack other turns.
  if (repliesIn(reply).length < count) return [turnTable(reply), conversation(reply.turns, wanted)];
  const turns = lineage(reply.contexts ?? []);
  const messages = new Map([...reply.opening, ...reply.turns].map((each) => [each.index, each]));
  const parts = [];
  let given = [];
  for (const each of reply.turns) {
    const { turn } = each;
    if (turn == null) {
      given.push(el("div.given.message", message(each, wanted)));
      continue;
    }
    const origin = turns[turn] && fork(turns, turn, messages);
    const said = [message(each, wanted), asWritten(reply, turn, wanted)];
    parts.push(el("div.turn", heading(reply, turn), origin, given, said));
    given = [];
  }
  return [parts, given];
}
