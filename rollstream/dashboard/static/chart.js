// One chart. The server thins the curves, so zooming asks it again.

import { count, el, number, styled, versions } from "./page.js";
import { colourOf } from "./runs.js";
import { isZoomed, setView, view } from "./view.js";

export const dark = matchMedia("(prefers-color-scheme: dark)");
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((n) => [n, 2 * n, 5 * n]);
// A held-out dot answers the mouse from this many pixels away.
const REACH = 10;
const STROKES = { solid: [], dashed: [5, 5], dotted: [2, 3], double: [9, 3, 2, 3] };

export const nothingToDraw = () =>
  el("p.empty", isZoomed() ? "Nothing in these steps" : "Nothing yet");

export class Chart {
  /** The names of the lines that the reader has switched off. */
  hidden = new Set();
  /** The step that the reader has gone to with the keyboard. */
  picked = null;

  /**
   * `lines()` gives `{label, colour, table, name}` for each line, and perhaps a `stroke`.
   * `marks()` gives `{label, colour, step}` for each step to point out. A colour is a number.
   */
  constructor(card, title, height, lines, marks) {
    Object.assign(this, { height, lines, marks, box: el("div.plot"), layer: el("div") });
    Object.assign(this.box, { tabIndex: 0, role: "group", onkeydown: (e) => this.press(e) });
    this.box.ariaLabel = "Chart. Left and right read values, plus and minus zoom, 0 shows all.";
    this.box.onblur = () => this.point(null);
    this.box.addEventListener("mousemove", () => (this.picked = null), { capture: true });
    card.append(el("h2", title), this.box);
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.box);
  }

  size() {
    return { width: this.box.clientWidth, height: this.height };
  }

  draw() {
    const lines = this.lines()
      .map((line) => ({ ...line, key: line.label }))
      .flatMap(withEarlierSeries)
      .map((line) => ({ ...line, ...line.table.series[line.name] }))
      .filter((line) => line.mean);
    // A spike in one step would vanish in the mean of hundreds.
    const banded = lines.filter((line) => line.low && !this.hidden.has(line.key));
    const columns = [
      ...lines.map((line) => [line.table.steps, line.mean]),
      ...banded.map((line) => [line.table.steps, line.high, line.low]),
    ];
    const looks = (line) => [line.label, line.colour, line.stroke, banded.includes(line)];
    const shape = JSON.stringify([lines.map(looks), [...this.hidden], dark.matches, isZoomed()]);
    this.shown = lines;
    if (shape !== this.shape) {
      this.shape = shape;
      this.plot?.destroy();
      this.box.replaceChildren(lines.length ? "" : nothingToDraw());
      this.plot = lines.length
        ? new uPlot(this.options(lines, banded), uPlot.join(columns), this.box)
        : null;
      this.plot?.over.append(this.layer);
    } else {
      this.plot?.setData(uPlot.join(columns));
    }
  }

  options(lines, banded) {
    const axis = {
      stroke: css("--muted"),
      font: `11px ${css("--font")}`,
      grid: { stroke: css("--grid"), width: 1 },
      ticks: { show: false },
    };
    const series = lines.map((line, i) => ({
      label: line.label,
      show: !this.hidden.has(line.key),
      stroke: colourOf(line.colour),
      width: 1.75,
      spanGaps: true,
      points: {
        show: () => this.shown[i].mean.length <= (isHeldOut(line) ? 60 : 1),
        size: 7,
        fill: colourOf(line.colour),
      },
      dash: STROKES[strokeOf(line)],
      value: (plot) => reading(this.shown[i], this.stepRead(plot, this.shown[i], plot.cursor.idx)),
    }));
    const edges = banded.flatMap(({ colour }) => {
      const edge = { class: "edge", stroke: colourOf(colour, 0.35), spanGaps: true };
      return [0, 1].map(() => ({ ...edge, points: { show: false } }));
    });
    const bands = banded.map(({ colour }, i) => ({
      series: [1, 2].map((n) => lines.length + 2 * i + n),
      fill: colourOf(colour, 0.13),
    }));
    const ofLine = (choose) => (_, i) => (lines[i - 1] ? choose(lines[i - 1]) : null);
    const markers = {
      width: 2,
      dash: ofLine(strokeOf),
      stroke: ofLine((line) => colourOf(line.colour)),
    };
    const step = { label: "step", value: (_, at) => (at == null ? "latest" : count(at)) };
    const widest = (_, labels) => 16 + 6.5 * Math.max(3, ...(labels ?? []).map((l) => l.length));
    return {
      ...this.size(),
      padding: [8, 16, 0, 0],
      scales: { x: { time: false, range: (_, a, b) => (a === b ? [a - 1, b + 1] : [a, b]) } },
      axes: [
        { ...axis, size: 24, incrs: WHOLE_STEPS, grid: { show: false } },
        { ...axis, size: widest, space: 28, values: (_, ticks) => ticks.map(tickLabel) },
      ],
      series: [step, ...series, ...edges],
      bands,
      legend: { markers },
      cursor: {
        y: false,
        // By default a line with no value at the cursor would show its nearest one.
        dataIdx: (plot, i, at) => {
          const line = this.shown[i - 1];
          return line && at != null ? plot.valToIdx(this.stepRead(plot, line, at)) : at;
        },
        drag: { setScale: false, dist: 5 },
        bind: { dblclick: () => showAll },
      },
      hooks: {
        setSelect: [(plot) => this.selected(plot)],
        setSeries: [(_, i, { show }) => this.toggled(lines[i - 1], show)],
        draw: [(plot) => this.drawn(plot)],
      },
    };
  }

  /** The step for which a line answers while the cursor is at the point with this index. */
  stepRead(plot, line, at) {
    const step = plot.data[0][at];
    if (step == null || this.picked != null || !isHeldOut(line)) return step;
    const away = (other) => Math.abs(plot.valToPos(other, "x") - plot.valToPos(step, "x"));
    const nearest = line.table.steps.reduce((a, b) => (away(b) < away(a) ? b : a));
    return away(nearest) <= REACH ? nearest : step;
  }

  toggled(line, isShown) {
    if (!line || isShown == null) return;
    this.hidden[isShown ? "delete" : "add"](line.key);
    setTimeout(() => this.draw());
  }

  /** New points and a new size both move the steps. */
  drawn(plot) {
    const { min, max } = plot.scales.x;
    const mark = ({ step, label, colour }, i) => {
      const share = Math.max(0, (step - min) / (max - min));
      const node = el(share > 0.5 ? "div.marker.late" : "div.marker", el("span", label));
      styled(styled(node, "--tint", colourOf(colour)), "--row", i);
      return styled(node, "left", `${100 * share}%`);
    };
    // A branch's first point is one step after its origin.
    const inside = this.marks().filter(({ step }) => min - 1 <= step && step <= max);
    this.layer.replaceChildren(...inside.map(mark));
    if (this.picked != null) queueMicrotask(() => this.point(this.picked));
  }

  point(step) {
    this.picked = step;
    if (!this.plot) return;
    const { min, max } = this.plot.scales.x;
    const left = this.plot.valToPos(Math.max(min, Math.min(max, step)), "x");
    this.plot.setCursor(step == null ? { left: -10, top: -10 } : { left, top: 1 });
  }

  selected(plot) {
    const { left, width } = plot.select;
    if (!width) return;
    const [first, last] = [left, left + width].map((x) => plot.posToVal(x, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    // The last point stands for the steps after it too.
    zoom(first, last + this.shown[0].table.width - 1);
  }

  press(event) {
    if (event.key === "0" && !this.plot) showAll();
    if (!this.plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const [steps] = this.plot.data;
    const at = this.plot.cursor.idx ?? steps.length - 1;
    const point = (i) => this.point(steps[Math.max(0, Math.min(steps.length - 1, i))]);
    const span = Math.max(2, (view.to ?? steps.at(-1)) - (view.from ?? steps[0]));
    const around = (reach) => zoom(steps[at] - reach, steps[at] + reach);
    const action = {
      ArrowLeft: () => point(at - (event.shiftKey ? 10 : 1)),
      ArrowRight: () => point(at + (event.shiftKey ? 10 : 1)),
      Home: () => point(0),
      End: () => point(Infinity),
      "+": () => around(span / 4),
      "-": () => around(span),
      0: showAll,
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }
}

/** What was measured with other prompts, settings or rewards gets a line of its own. */
function withEarlierSeries(line) {
  const until = (table) => `${line.label}, until step ${count(table.series.step.last)}`;
  return [line, ...line.table.earlier.map((table) => ({ ...line, table, label: until(table) }))];
}

const zoom = (first, last) => setView({ from: Math.max(0, Math.floor(first)), to: Math.ceil(last) });
export const showAll = () => setView({ from: "", to: "" });
const isHeldOut = (line) => "version_min" in line.table.series;
const strokeOf = (line) => line.stroke ?? (isHeldOut(line) ? "dashed" : "solid");

/** Ticks are round numbers, so all their digits are few. */
function tickLabel(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(12)).toExponential();
  const notation = size >= 1e5 ? "compact" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: 12 });
}

/** What a line says about a step, and what exactly that covers. With no step, its last value. */
function reading(line, step) {
  const { steps, width, series } = line.table;
  const [oldest, newest] = [series.version_min, series.version_max];
  if (step == null) {
    const isLatest = isHeldOut(line) && line.last_step === oldest.last_step;
    return number(line.last) + (isLatest ? ` (${versions(oldest.last, newest.last)})` : "");
  }
  if (isHeldOut(line) && width === 1) {
    const measures = (_, n) => oldest.mean[n] <= step && step <= newest.mean[n];
    const i = steps.includes(step) ? steps.indexOf(step) : steps.findLastIndex(measures);
    return i < 0 ? "–" : `${number(line.mean[i])} (${versions(oldest.mean[i], newest.mean[i])})`;
  }
  const endOf = (each) => Math.ceil(each / width) * width;
  const i = steps.findIndex((first) => first <= step && step <= endOf(first));
  if (i < 0 || width === 1) return number(line.mean[i]);
  const last = Math.min(endOf(steps[i]), series.step.last);
  return `${number(line.mean[i])} (mean of steps ${count(steps[i])}–${count(last)})`;
}
