// Curves over steps. Each is one row of a grid, drawn through both extremes of every column.

import { colour, fill, h } from "./dom.js";
import { figure, steps, whole } from "./format.js";
import uPlot from "./vendor/uplot.js";

const SERIES_COLOURS = 6;
const MAX_CURVES = 12;
const LOGARITHMIC_FROM = 300;

export class Chart {
  #plot = null;
  #look = "";
  #data = null;

  constructor(title, height, zoom) {
    Object.assign(this, { height, zoom });
    this.scaleName = h("small");
    this.holder = h("div", { class: "plot", role: "img", ondblclick: () => zoom() });
    this.legend = h("div", { class: "series" });
    this.element = h("section", { class: "card chart" }, h("h3", {}, title, this.scaleName), this.holder, this.legend);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.holder);
  }

  /** Each curve has a `label`, a `grid` and a `row` of it, and is dashed if it `isOther` run's. A `hue` fixes its colour. */
  show(curves, { first, last, alerts, step, isZoomed }) {
    const points = curves.map(pointsOf);
    const scale = scaleFor(points.flatMap(([, values]) => values));
    const broken = [false, true].flatMap((isOther) => brokenOf(curves.filter((curve) => curve.isOther === isOther)));
    const joined = points.length ? uPlot.join(points) : [[]];
    this.#data = { curves, joined, scale, first, last, alerts, step, broken };
    this.scaleName.textContent = [scale.isLogarithmic && "log scale", !curves.length && (isZoomed ? "no value in these steps" : "not recorded")].filter(Boolean).join("");
    const look = JSON.stringify([curves.map((curve) => [curve.label, curve.hue, curve.isOther, isCoarse(curve)]), colour("text")]);
    const drawn = joined.map((values, i) => (i ? values.map((value) => (value == null ? value : scale.to(value))) : values));
    if (look === this.#look) this.#plot.setData(drawn);
    else {
      this.#plot?.destroy();
      this.#look = look;
      this.#plot = new uPlot(this.#options(), drawn, this.holder);
    }
    this.holder.ariaLabel = `Steps ${first} to ${last}${broken.map(({ prefix, at }) => `, with ${prefix}NaN or Inf from step ${at[0]}`).join("")}`;
    this.#showValues();
  }

  destroy() {
    this.#plot?.destroy();
  }

  #size() {
    return { width: this.holder.clientWidth || 300, height: this.height };
  }

  #options() {
    const axis = { stroke: colour("muted"), font: "11px Roboto, sans-serif", grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    const wholeSteps = Array.from({ length: 48 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));
    const onSelect = (plot) => {
      const { left, width } = plot.select;
      plot.setSelect({ width: 0, height: 0 }, false);
      if (width > 5) this.zoom(...[left, left + width].map((x) => Math.round(plot.posToVal(x, "x"))));
    };
    return {
      ...this.#size(),
      padding: [10, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { setScale: false }, sync: { key: "steps", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } } },
      scales: { x: { time: false, range: () => [this.#data.first, Math.max(this.#data.last, this.#data.first + 1)] } },
      axes: [
        { ...axis, size: 24, space: 70, incrs: wholeSteps, values: (_, ticks) => ticks.map(whole) },
        { ...axis, size: 58, space: 28, values: (_, ticks) => ticks.map((tick) => figure(this.#data.scale.from(tick), this.#data.scale.digits)) },
      ],
      series: [{}, ...this.#data.curves.map((curve, i) => ({ stroke: strokeOf(curve, i), width: 1.5, dash: curve.isOther ? [5, 3] : [], points: isCoarse(curve) ? { show: false } : {} }))],
      hooks: { draw: [(plot) => this.#drawMarks(plot)], setCursor: [() => this.#showValues()], setSelect: [onSelect] },
    };
  }

  #drawMarks(plot) {
    const { first, last, alerts, step, broken } = this.#data;
    const [pen, { top, height }, unit] = [plot.ctx, plot.bbox, devicePixelRatio];
    const x = (at) => Math.round(plot.valToPos(Math.min(at, last), "x", true));
    const isInside = (at) => at >= first && at <= last + 1;
    pen.save();
    for (const { isOther, at } of broken) {
      pen.fillStyle = colour(markOf(isOther));
      for (const each of at.filter(isInside)) pen.fillRect(x(each) - 2 * unit, top + height - (isOther ? 15 : 7) * unit, 4 * unit, 7 * unit);
    }
    pen.font = `${10 * unit}px sans-serif`;
    Object.assign(pen, { textAlign: "center", textBaseline: "top" });
    for (const alert of alerts.filter((each) => isInside(each.step)).reverse()) {
      pen.fillStyle = colour(alert.severity);
      pen.fillRect(x(alert.step), top, unit, height);
      pen.fillText("▼", x(alert.step) + unit / 2, 0);
    }
    pen.fillStyle = colour("text");
    for (let y = 0; isInside(step) && y < height; y += 6 * unit) pen.fillRect(x(step), top + y, unit, 3 * unit);
    pen.restore();
  }

  /** Those under the pointer, or else at the selected step, or else the last. */
  #showValues() {
    const { curves, joined, step, first, last, broken } = this.#data;
    const at = joined[0][this.#plot?.cursor.idx] ?? (step >= first && step <= last ? step : last);
    const values = curves.map(({ grid, row }) => {
      let column = grid.columnOf(at);
      while (column > 0 && !grid.hasCell(row * grid.columns + column)) column--;
      const [cell, when] = [row * grid.columns + column, [grid.first[column], grid.last[column]]];
      const value = grid.textOf(cell) ?? "NaN or Inf";
      return grid.hasCell(cell) && when.some((each) => each !== at) ? `${value} (${steps(...when)})` : value;
    });
    const omitted = curves.reduce((sum, curve) => sum + (curve.omitted ?? 0), 0);
    const keys = broken.map((each) => [markOf(each.isOther), `${each.prefix}NaN or Inf, first drawn at ${each.onset}`]);
    fill(this.legend, [this.#look, values, at, keys, omitted], () => [
      curves.map((curve, i) => {
        const swatch = h("i", { style: `border-top: 2px ${curve.isOther ? "dashed" : "solid"} ${strokeOf(curve, i)}` });
        return h("span", {}, swatch, curve.label, h("b", {}, values[i]));
      }),
      omitted > 0 && h("span", {}, `and ${whole(omitted)} more`),
      keys.map(([mark, text]) => h("span", {}, h("i", { class: "broken", style: `background: var(--${mark})` }), text)),
      curves.length > 0 && h("span", { class: "at" }, `step ${whole(at)}`),
    ]);
  }
}

/** The wanted rows of this run's grid and of the other run's. */
export function curvesOf(grids, runs, isWanted, labelOf) {
  return grids.flatMap((whole, index) => {
    const grid = whole.part(isWanted);
    if (!grid.columns) return [];
    const prefix = grids.length > 1 ? `${runs[index]}: ` : "";
    const [all, shown] = [grid.names.length, Math.min(grid.names.length, MAX_CURVES / grids.length)];
    return Array.from({ length: shown }, (_, i) => {
      const row = i && Math.round((i * (all - 1)) / (shown - 1));
      return { grid, row, prefix, label: prefix + labelOf(grid.names[row]), isOther: index > 0, omitted: i ? 0 : all - shown };
    });
  });
}

const strokeOf = (curve, index) => colour(`series${(curve.hue ?? index) % SERIES_COLOURS}`);
const markOf = (isOther) => (isOther ? "nonfinite-other" : "nonfinite");

/** Where any of one run's curves is not finite. They share a grid. */
function brokenOf(curves) {
  const { grid, prefix, isOther } = curves[0] ?? {};
  const columns = [...(grid?.first ?? []).keys()].filter((column) => curves.some(({ row }) => grid.bad[row * grid.columns + column]));
  if (!columns.length) return [];
  return [{ prefix, isOther, at: columns.map((column) => grid.first[column]), onset: steps(grid.first[columns[0]], grid.last[columns[0]]) }];
}

/** Then a point is one of a column's extremes, and a dot would pass for the value at its step. */
const isCoarse = ({ grid }) => grid.first.some((first, column) => first !== grid.last[column]);

function pointsOf({ grid, row }) {
  const [positions, values] = [[], []];
  for (let column = 0; column < grid.columns; column++) {
    const cell = row * grid.columns + column;
    if (!grid.hasCell(cell)) continue;
    // Which extreme came first is not known. Going on from the nearer one keeps a smooth curve smooth.
    const pair = [grid.low[cell], grid.high[cell]];
    const before = values.at(-1) ?? grid.high[cell + 1];
    if ((Math.abs(pair[1] - before) < Math.abs(pair[0] - before)) === values.length > 0) pair.reverse();
    [...new Set([grid.first[column], grid.last[column]])].forEach((step, i) => {
      positions.push(step);
      values.push(Number.isNaN(pair[i]) ? null : pair[i]);
    });
  }
  return [positions, values];
}

/** uPlot finds no ticks for very large or small numbers, so it is given numbers near 1. */
function scaleFor(values) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  if (least > 0 && most > LOGARITHMIC_FROM * least) {
    return { isLogarithmic: true, digits: 2, to: Math.log10, from: (value) => 10 ** value };
  }
  const size = known.length ? Math.max(Math.abs(least), Math.abs(most)) : 0;
  const unit = size ? 10 ** Math.floor(Math.log10(size)) : 1;
  return { isLogarithmic: false, digits: most - least < size / 100 ? 6 : 4, to: (value) => value / unit, from: (value) => value * unit };
}
