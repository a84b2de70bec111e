// What the reader has chosen. It lives in the address, so reload, Back and links keep it.

const NEED_NO_DASHBOARD = ["metric", "at"];
const watchers = [];

export const viewAt = (url) => Object.fromEntries(new URLSearchParams(new URL(url).hash.slice(1)));

export let view = viewAt(location);
let isFrozen = false;

/** Once the dashboard has ended, nothing can be chosen that the page would have to ask it for. */
export function freezeView(frozen) {
  isFrozen = frozen;
  for (const controls of document.querySelectorAll("fieldset")) controls.disabled = frozen;
}

/** An empty value takes its key out of the address. */
export const setView = (changes) => change(changes, "pushState");

/** For what the page has chosen by itself, which Back should not stop at. */
export const noteView = (changes) => change(changes, "replaceState");

function change(changes, how) {
  if (isFrozen && !Object.keys(changes).every((key) => NEED_NO_DASHBOARD.includes(key))) return;
  const kept = Object.entries({ ...view, ...changes }).filter(([, value]) => (value ?? "") !== "");
  const hash = `#${new URLSearchParams(kept)}`;
  if (hash !== (location.hash || "#")) history[how](null, "", hash);
  announce();
}

/** Calls `handler` whenever one of these keys changes. */
export function onView(keys, handler) {
  watchers.push({ keys, handler });
}

export const chosen = (keys) =>
  Object.fromEntries(keys.filter((key) => key in view).map((key) => [key, view[key]]));

export const isZoomed = () => "from" in view || "to" in view;

function announce() {
  const before = view;
  view = viewAt(location);
  for (const { keys, handler } of watchers) {
    if (keys.some((key) => view[key] !== before[key])) handler();
  }
}

addEventListener("popstate", () => (isFrozen ? noteView({}) : announce()));
