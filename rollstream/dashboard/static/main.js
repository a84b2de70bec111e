import { drawCharts, showZoom } from "./charts.js";
import { showFigures } from "./figures.js";
import { openGroup } from "./group.js";
import { followEvaluations } from "./held_out.js";
import { byId, get } from "./page.js";
import { land } from "./place.js";
import { showRescoring } from "./rescoring.js";
import { followRollouts } from "./rollouts.js";
import { runNames, showComparison } from "./runs.js";
import { showGone, showStatus } from "./status.js";
import { chosen, freezeView, onView, view } from "./view.js";

const POLL_MS = 2000;
const STATUS_SECONDS = 8;

let comparison;
let statuses;
let loaded;
let loading = Promise.resolve();
let hasEnded = false;

const report = (error) => hasEnded || showGone(error);

async function loadCurves() {
  const asked = () => JSON.stringify(chosen(["from", "to"]));
  const mine = asked();
  const { from: first = 0, to: last } = view;
  const range = last == null ? { first } : { first, last };
  const curves = await Promise.all(runNames.map((_, run) => get("series", { run, ...range })));
  if (mine !== asked()) return;
  showFigures(curves[view.run ?? 0]);
  showRescoring(curves[view.run ?? 0].rescoring);
  drawCharts(curves);
  showZoom();
}

/** All that is read from the runs' files, if any has changed or the reader wants other parts. */
async function load() {
  if (!statuses) return;
  const files = statuses.map((each) => [each.revision, each.run.origin]);
  const revision = JSON.stringify([chosen(["run", "from", "to"]), files]);
  if (revision === loaded) return;
  await Promise.all([loadCurves(), followRollouts(statuses), followEvaluations()]);
  if (!loaded) await openGroup().then(land);
  loaded = revision;
}

function loadNext() {
  loading = loading.then(load).catch(report);
}

function showStatuses(shown) {
  showComparison(comparison.runs, shown, comparison.settings);
  showStatus(shown[view.run ?? 0]);
}

async function refresh() {
  comparison = await get("comparison", {}, STATUS_SECONDS);
  const asked = comparison.runs.map((_, run) => get("status", { run }, STATUS_SECONDS));
  const answers = await Promise.all(asked);
  if (hasEnded) return;
  showStatuses((statuses = answers));
  // A long first read of the files must not hold up the next status.
  loadNext();
}

async function poll() {
  if (!document.hidden && !hasEnded) await refresh().catch(report);
  setTimeout(poll, POLL_MS);
}

function setEnded(ended) {
  hasEnded = ended;
  byId("gone").hidden = !ended;
  freezeView(ended);
}

/** What the page says of a run that has ended stays true. Any other goes on without it. */
function showLastWords() {
  setEnded(true);
  showStatuses(statuses.map((each) => (each.ending ? each : { ...each, state: "out of date" })));
  if (!statuses[view.run ?? 0].ending) showGone(new Error("The dashboard has ended."));
}

/** The dashboard says when it is about to end, and waits until this page has the last of it. */
function awaitFarewell() {
  const socket = new WebSocket(new URL("api/farewell", location).href.replace(/^http/, "ws"));
  socket.onopen = () => setEnded(false);
  socket.onclose = () => setTimeout(awaitFarewell, 2 * POLL_MS);
  socket.onmessage = async () => {
    try {
      await refresh();
      await loading;
      showLastWords();
    } catch (error) {
      report(error);
    } finally {
      socket.close();
    }
  };
}

onView(["from", "to"], loadNext);
onView(["run"], () => {
  if (statuses) showStatuses(statuses);
  loadNext();
});
awaitFarewell();
poll();
