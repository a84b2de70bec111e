// The part of the page that the reader is at. It is in the address, so that a link lands there.

import { byId } from "./page.js";
import { noteView, view, viewAt } from "./view.js";

const PARTS = ["rescoring", "charts", "pipeline", "held-out", "rollouts"];

const partOf = ({ at, group, prompt }) => at ?? (group ? "rollouts" : prompt ? "held-out" : "top");

/** Taken now, since the page will add the group and the prompt that it opens by itself. */
export const linkedPart = partOf(view);

function partInView() {
  // The last parts may be too short to reach the middle.
  const isAtEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - 1;
  const line = isAtEnd ? innerHeight : innerHeight / 2;
  const isReached = (id) => !byId(id).hidden && byId(id).getBoundingClientRect().top < line;
  return (scrollY > 0 && PARTS.findLast(isReached)) || "top";
}

function goTo(part) {
  if (part === partInView()) return;
  if (!PARTS.includes(part)) return scrollTo(0, 0);
  byId(part === "rollouts" && view.group ? "group" : part).scrollIntoView();
}

function note() {
  if (view.at !== partInView()) noteView({ at: partInView() });
}

/** Once all is loaded, and so has its height. A reader who has scrolled by then is left alone. */
export function land() {
  if (!scrollY) goTo(linkedPart);
  addEventListener("scroll", note);
  // Back, or an address that was pasted into this tab.
  addEventListener("hashchange", ({ newURL }) => goTo(partOf(viewAt(newURL))));
}

history.scrollRestoration = "manual";
noteView({ at: linkedPart });
