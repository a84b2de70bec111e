// The list of groups, and the newest one beside the reward.

import { parsePlace, placeText } from "./group.js";
import { button, byId, count, el, fill, get, markCurrent, marked, mean, number } from "./page.js";
import { offer, pill, prose, steerByArrows, styled } from "./page.js";
import { blank } from "./messages.js";
import { bestFirst } from "./replies.js";
import { chosen, noteView, onView, setView, view } from "./view.js";

const PAGE = 30;
const LATEST_REPLIES = 5;
const form = byId("filters");
const list = byId("groups");
const FILTERS = [...form.elements].map((field) => field.name).filter(Boolean);

let search;
let statuses = [];
/** The group that the page opened by itself. */
let offered;

const isFiltered = () => Object.keys(chosen(FILTERS)).length > 0;
const showCurrent = () => markCurrent(list, (row) => row.dataset.place === view.group);
const status = () => statuses[view.run ?? 0];

function offerFirst() {
  if (!view.group && list.firstChild) noteView({ group: (offered = list.firstChild.dataset.place) });
  showCurrent();
}

function rowOf(group) {
  const { rewards } = group;
  const [least, most] = [Math.min(0, ...rewards), Math.max(1, ...rewards)];
  const mark = (reward) => styled(el("i"), "--level", (reward - least) / (most - least));
  const row = button(
    "button",
    () => setView({ group: placeText(group) }),
    el("span.prompt", marked(group.prompt, !view.within && view.text)),
    el("b", rewards.length ? number(mean(rewards)) : ""),
    el("span.muted", pill(group.outcome), ` step ${count(group.step)} · ${group.source}`),
    el("span.marks", rewards.slice(0, 16).map(mark)),
    group.reason && el("span.reason", group.reason),
  );
  row.dataset.place = placeText(group);
  return row;
}

/** Each request reads only so much, so this asks again until it has a page or the end. */
async function extend(mine) {
  const wanted = mine.found + PAGE;
  fill("refused");
  byId("results").ariaBusy = byId("more").disabled = true;
  try {
    while (mine.next && mine.found < wanted) {
      const { groups, next } = await get("groups", { ...mine.filters, ...mine.next });
      if (mine !== search) return;
      if (!mine.found) list.replaceChildren();
      list.append(...groups.map(rowOf));
      Object.assign(mine, { next, found: mine.found + groups.length });
      offerFirst();
      if (next) fill("searched", `Searched back to step ${count(next.last)}.`);
    }
    const none = nothing(isFiltered() ? "No group matches." : "No rollouts yet.");
    if (!mine.next) fill("searched", mine.found ? "No more groups." : none);
  } catch (error) {
    if (mine !== search) return;
    fill("refused", error.message);
    fill("searched");
  }
  byId("results").ariaBusy = byId("more").disabled = false;
  byId("more").hidden = !mine.next || !mine.found;
}

function nothing(reason) {
  const isOff = status()?.run.saves === "off";
  return isOff ? prose("`run.save_rollouts` is off, so none are saved.") : reason;
}

function reload() {
  byId("newer").hidden = true;
  search = { filters: chosen(FILTERS), next: {}, found: 0, revision: status()?.revision.rollouts };
  return extend(search);
}

/** For other filters or another run, where nothing of the old list applies. */
function searchAnew() {
  showFilters();
  list.replaceChildren();
  byId("results").scrollTop = 0;
  byId("more").hidden = true;
  fill("searched", "Searching…");
  return reload();
}

function showFilters() {
  offer(form.elements.source, [view.source ?? ""]);
  for (const name of FILTERS) form.elements[name].value = view[name] ?? "";
}

async function showLatest() {
  const { run } = view;
  const { groups } = await get("groups");
  const group = groups.find(({ outcome }) => outcome === "trained") ?? groups[0];
  const detail = group && (await get("group", parsePlace(placeText(group))).catch(() => null));
  if (run !== view.run) return;
  if (!detail) return fill("latest", el("p.muted", nothing("No rollouts yet.")));
  const sorted = bestFirst(detail.replies.filter(({ outcome }) => outcome === group.outcome));
  const shown = Math.min(LATEST_REPLIES, sorted.length);
  const spread = (_, i) => sorted[Math.round((i * (sorted.length - 1)) / Math.max(1, shown - 1))];
  // Long replies begin alike, and the answer is at the end.
  const ends = (text) => (text.length > 100 ? [text.slice(0, 100) + "…", text.slice(-30)] : [text]);
  const spans = (text) =>
    text.trim() ? ends(text).map((end) => el("span", end)) : el("span.muted", blank(text));
  const line = ({ reward, completion, reason }) =>
    el("div", el("b", number(reward)), spans(completion ?? reason));
  const answer = sorted[0].answer_text && ` · answer ${sorted[0].answer_text}`;
  fill(
    "latest",
    el("p.prompt", group.prompt),
    Array.from({ length: shown }, spread).map(line),
    el("p.prompt.muted", `Step ${count(group.step)} · ${group.outcome}${answer}`),
  );
}

/** The list follows the run until the reader uses it. Then it only says that there is more. */
export async function followRollouts(latest) {
  statuses = latest;
  const hasGoneOn = search?.revision !== status().revision.rollouts;
  const isUsed = view.group !== offered || isFiltered() || search?.found > PAGE;
  const stays = search?.found > 0 && (isUsed || byId("results").matches(":hover, :focus-within"));
  byId("newer").hidden = !(hasGoneOn && stays);
  const isBusy = byId("more").disabled && isFiltered();
  const follows = hasGoneOn && !stays && !isBusy;
  const offerSources = (names) => offer(form.elements.source, names);
  await Promise.all([showLatest(), get("sources").then(offerSources), follows && reload()]);
}

form.onsubmit = (event) => {
  event.preventDefault();
  const filters = Object.fromEntries(FILTERS.map((name) => [name, form.elements[name].value]));
  const before = search;
  setView({ ...filters, group: "" });
  if (search === before) searchAnew();
};
for (const select of form.querySelectorAll("select")) select.onchange = () => form.requestSubmit();
byId("more").onclick = () => extend(search);
byId("newer").onclick = () => {
  byId("results").scrollTop = 0;
  reload();
};
onView(["run", ...FILTERS], searchAnew);
onView(["group"], offerFirst);
steerByArrows(list);
showFilters();
