// Evaluations, and one held-out prompt's replies in several of them, side by side.

import { question } from "./messages.js";
import { button, byId, choice, count, el, fill, get, markCurrent, marked, mean } from "./page.js";
import { number, plural, replace, revealHits, steerByArrows, table } from "./page.js";
import { versions, withError } from "./page.js";
import { linkedPart } from "./place.js";
import { bestFirst, replyCards } from "./replies.js";
import { noteView, onView, setView, view } from "./view.js";

const COMPARED = 3;
const MOST_COMPARED = 12;
const CHANGES = { "": "All", worse: "Got worse", better: "Got better" };
const list = byId("prompts");

let evaluations = [];
/** The run that they are of. */
let owner;
/** What the list was last asked for, and the replies beside it. */
let listing;
let opening;
let showing = Promise.resolve();
let isBeingRead = linkedPart === "held-out";

const weightsOf = (evaluation) => versions(evaluation.version_min, evaluation.version_max);
const stepsOf = (some) => some.map((each) => each.began_at_step).join(",");
const seriesOf = (evaluation) => evaluation.comparable_since ?? 0;
const isCurrent = (evaluation) => seriesOf(evaluation) === seriesOf(evaluations.at(-1));

function showError(error) {
  listing = opening = null;
  fill("unlisted", error.message);
}

/** Those that the reader has ticked. At first, the last series' first, middle and last. */
function compared() {
  const steps = view.evaluations?.split(",").map(Number) ?? [];
  const ticked = evaluations.filter((each) => steps.includes(each.began_at_step));
  if (ticked.length) return ticked;
  const current = evaluations.filter(isCurrent);
  const spread = (_, i) => Math.round((i * (current.length - 1)) / (COMPARED - 1));
  return [...new Set(Array.from({ length: COMPARED }, spread))].map((i) => current[i]);
}

function showEvaluations() {
  const ticked = compared();
  const tick = (evaluation) => {
    const box = Object.assign(el("input"), { type: "checkbox", value: evaluation.began_at_step });
    box.checked = ticked.includes(evaluation);
    box.disabled = ticked.length === (box.checked ? 1 : MOST_COMPARED);
    const others = ticked.filter((each) => each !== evaluation);
    box.onchange = () =>
      setView({ evaluations: stepsOf(box.checked ? [...others, evaluation] : others) });
    return el("label", box, weightsOf(evaluation));
  };
  const named = (values, prefix = "") =>
    Object.entries(values ?? {}).map(([name, value]) => `${prefix}${name} ${number(value)}`);
  const row = (each) => [
    tick(each),
    count(each.began_at_step),
    withError(each.reward_mean, each.reward_stderr),
    count(each.prompts ?? 0),
    count(each.failed ?? 0),
    [
      ...named(each.pass_at, "pass@"),
      ...named(each.rewards),
      ...(isCurrent(each) ? [] : ["with other prompts, settings or rewards"]),
    ].join(" · "),
  ];
  const heads = ["Weights", "Began at step", "Reward", "Prompts", "Failed", "Pass rates and parts"];
  replace("evaluations", table(heads, evaluations.toReversed().map(row)));
  byId("newest").hidden = ticked.includes(evaluations.at(-1));
}

/** The choice among all prompts and those that changed, which takes two evaluations. */
function showChanges(counts) {
  const shown = compared();
  const offer = ([change, label]) => {
    const choose = () => setView({ change, prompt: "" });
    const isChosen = change === (view.change ?? "");
    return choice(label, isChosen, choose, `${label} ${count(counts[change])}`);
  };
  const hasChoice = shown.length > 1 || view.change;
  fill("changes", hasChoice && Object.entries(CHANGES).map(offer));
  const [first, last] = [shown[0], shown.at(-1)].map(weightsOf);
  fill("between", view.change && `From ${first} to ${last}, the largest change first.`);
}

function rowOf({ key, prompt, rewards, failed }) {
  const row = button(
    "button",
    () => setView({ prompt: key }),
    el("span.prompt", marked(prompt, view.asks)),
    el("b", rewards.map((reward, i) => (failed[i] ? "failed" : number(reward))).join(" → ")),
  );
  row.dataset.key = key;
  return row;
}

function nothing() {
  if (view.change) return `No prompt${view.asks ? " that matches" : ""} got ${view.change}.`;
  return view.asks ? "No prompt or reply matches." : "These evaluations saved no replies.";
}

/** The same step may be evaluated again after a resume, and then has another time. */
const identity = (...more) => JSON.stringify([owner, compared().map(({ time }) => time), ...more]);

async function listPrompts(start = 0) {
  const asked = { steps: stepsOf(compared()), text: view.asks ?? "", change: view.change ?? "" };
  const mine = identity(asked);
  if (!start && mine === listing) return;
  listing = mine;
  const { prompts, counts } = await get("held_out_prompts", { ...asked, start });
  if (mine !== listing || (start && start !== list.children.length)) return;
  if (!start) list.replaceChildren();
  list.append(...prompts.map(rowOf));
  const total = counts[asked.change];
  byId("further").hidden = list.children.length >= total;
  fill("unlisted", total ? plural(total, "prompt") : nothing());
  showChanges(counts);
}

/** Shows the prompt that the address names. If these evaluations lack it, the first in the list. */
async function openPrompt() {
  const [key, shown, first] = [view.prompt, compared(), list.firstChild?.dataset.key];
  markCurrent(list, (row) => row.dataset.key === key);
  const mine = identity(stepsOf(shown), key, view.asks);
  if (key && mine === opening) return;
  opening = mine;
  const found = key ? await get("held_out_replies", { steps: stepsOf(shown), key }) : [];
  if (mine !== opening) return;
  const [any] = found.flat();
  if (!any && first && first !== key) {
    noteView({ prompt: first });
    return view.prompt === first && openPrompt();
  }
  const average = mean(found.flat().flatMap((reply) => reply.reward ?? []));
  const column = (replies, i) =>
    el(
      "div.column",
      el("h3", `Weight ${weightsOf(shown[i])}`),
      replyCards(bestFirst(replies), average, view.asks),
      !replies.length && el("p.muted", "It saved no reply to this prompt."),
    );
  replace("across", any && [question(any, view.asks), el("div.columns", found.map(column))]);
  revealHits(byId("across"));
}

/** The list comes first, since it decides which prompt is opened if none is named. */
function show() {
  byId("held-out").hidden = !evaluations.length;
  showing = showing.then(async () => {
    if (!evaluations.length || owner !== view.run) return;
    showEvaluations();
    await listPrompts();
    await openPrompt();
  });
  return (showing = showing.catch(showError));
}

/** A new evaluation joins the comparison until the reader uses it. Then it is only offered. */
export async function followEvaluations() {
  const { run } = view;
  const fresh = await get("evaluations");
  if (run !== view.run) return;
  const isSameRun = run === owner;
  if (isSameRun && JSON.stringify(fresh) === JSON.stringify(evaluations)) return;
  const kept = isSameRun && isBeingRead && evaluations.length > 0 && stepsOf(compared());
  [evaluations, owner] = [fresh, run];
  if (kept) noteView({ evaluations: kept });
  await show();
}

const showAsked = () => (byId("asks").value = view.asks ?? "");

byId("asks").onchange = ({ target }) => setView({ asks: target.value, prompt: "" });
byId("further").onclick = () => listPrompts(list.children.length).then(openPrompt).catch(showError);
byId("newest").onclick = () => setView({ evaluations: "" });
for (const kind of ["focusin", "pointerdown", "scroll"]) {
  byId("held-out").addEventListener(kind, () => (isBeingRead = true), { capture: true });
}
onView(["evaluations", "asks", "change", "prompt"], show);
onView(["asks"], showAsked);
steerByArrows(list);
showAsked();
