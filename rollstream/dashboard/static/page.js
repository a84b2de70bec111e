// What every part of the page is built with.

import { view } from "./view.js";

export const byId = (id) => document.getElementById(id);

/** `el("p.muted", ...children)`. A string becomes a text node, so nothing is parsed as HTML. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

export function styled(node, property, value) {
  node.style.setProperty(property, value);
  return node;
}

export const button = (selector, onclick, ...children) =>
  Object.assign(el(selector, children), { type: "button", onclick });

export function pill(kind) {
  const node = el("span.pill", kind);
  node.dataset.kind = kind;
  return node;
}

export function table(heads, rows) {
  const row = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("table", row("th", heads), rows.map((cells) => row("td", cells)));
}

/** A message of ours, with what it has between backticks as code. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? el("code", part) : part));

const patternOf = (wanted) =>
  new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "giu");

/** The text, with each occurrence of `wanted` marked. */
export function marked(text, wanted) {
  if (!wanted) return text;
  return text.split(patternOf(wanted)).map((part, i) => (i % 2 ? el("mark.found", part) : part));
}

/** Marks the nodes that have a part of `wanted`, where their texts are read as one. */
export function markAcross(nodes, wanted) {
  if (!wanted) return;
  const whole = nodes.map((node) => node.textContent).join("");
  const isFound = new Uint8Array(whole.length);
  for (const { index, 0: hit } of whole.matchAll(patternOf(wanted))) {
    isFound.fill(1, index, index + hit.length);
  }
  let start = 0;
  for (const node of nodes) {
    const { length } = node.textContent;
    // A node with no text is the beginning of the next character.
    node.classList.toggle("hit", isFound.subarray(start, start + (length || 1)).includes(1));
    start += length;
  }
}

/** Scrolls each box to what was searched for, and opens what hides it. */
export function revealHits(pane) {
  for (const details of pane.querySelectorAll("details:has(.found)")) details.open = true;
  for (const box of pane.querySelectorAll("article, .context")) {
    const found = box.querySelector(".found, .hit");
    if (found) box.scrollTop = found.offsetTop - box.clientHeight / 2;
  }
}

/** Leaves the old nodes where nothing changed, which keeps the reader's selection. */
export function fill(id, ...children) {
  const fresh = byId(id).cloneNode();
  fresh.append(...children.flat(3).filter(Boolean));
  if (!fresh.isEqualNode(byId(id))) replace(id, ...fresh.childNodes);
}

/** The focus passes to the new control that has the same value. */
export function replace(id, ...children) {
  const value = byId(id).querySelector(":focus")?.value;
  byId(id).replaceChildren(...children.flat(3).filter(Boolean));
  const successor = value && byId(id).querySelector(`[value="${CSS.escape(value)}"]`);
  if (successor) successor.focus({ preventScroll: true });
}

/** One of several buttons, of which one is pressed. */
export const choice = (value, isPressed, onclick, ...children) =>
  Object.assign(button("button", onclick, children), { value, ariaPressed: String(isPressed) });

export function offer(select, values) {
  const offered = new Set([...select.options].map((option) => option.value));
  for (const value of new Set(values)) if (!offered.has(value)) select.add(new Option(value, value));
}

/** Makes a list of buttons one stop for Tab, with the arrow keys moving within it. */
export function steerByArrows(list) {
  list.onkeydown = (event) => {
    const { nextElementSibling: ArrowDown, previousElementSibling: ArrowUp } = event.target;
    const next = { ArrowDown, ArrowUp }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
}

export function markCurrent(list, isCurrent) {
  const rows = [...list.children];
  const current = rows.find(isCurrent);
  for (const row of rows) {
    row.ariaCurrent = String(row === current);
    row.tabIndex = row === (current ?? rows[0]) ? 0 : -1;
  }
}

/** Asks about the chosen run, unless the query names another. */
export async function get(path, query = {}, seconds = 60) {
  const url = `api/${path}?${new URLSearchParams({ run: view.run ?? 0, ...query })}`;
  const reply = await fetch(url, { signal: AbortSignal.timeout(1000 * seconds) }).catch(() => {
    throw new Error("The dashboard does not answer.");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

/** To five digits, or as many more as keep it from passing for a whole number. */
export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(5)).toExponential();
  if (size >= 1e4) return count(Math.round(value));
  const hides = (digits) => Number.isInteger(Number(value.toPrecision(digits)));
  const digits = [5, 6, 7, 8, 9].find((each) => !hides(each)) ?? 5;
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const mean = (values) => values.reduce((sum, each) => sum + each / values.length, 0);
export const percent = (share) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
export const versions = (oldest, newest) =>
  oldest === newest ? `version ${count(newest)}` : `versions ${count(oldest)}–${count(newest)}`;
export const withError = (value, error) =>
  error == null ? number(value) : `${number(value)} ± ${number(Number(error.toPrecision(2)))}`;
