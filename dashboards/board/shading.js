// From a grid's values to colours. Both scales can be read with any common kind of colour blindness.

import { figure } from "./format.js";

// Samples of viridis, by Stéfan van der Walt and Nathaniel Smith (CC0).
const SEQUENTIAL = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"];
const DIVERGING = {
  light: ["#0b4f9e", "#6aa7d8", "#eef0f2", "#f2a444", "#9c4400"],
  dark: ["#a9d6ff", "#3f7fba", "#33363b", "#b8701a", "#ffd08a"],
};
const SHADES = 129;
/** The relative scale reaches at least this factor, so that noise stays pale, and at most the second. */
const LEAST_FACTOR = 4;
const MOST_FACTOR = 100;
/** The absolute scale leaves out what is further than this below its top, such as gradients that are only rounding. */
const MOST_DECADES = 10;

export function stopsOf(shading) {
  return shading.isRelative ? DIVERGING[document.documentElement.dataset.theme] : SEQUENTIAL;
}

export function paletteOf(shading) {
  const stops = stopsOf(shading).map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  return Array.from({ length: SHADES }, (_, index) => {
    const place = (index / (SHADES - 1)) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const mix = stops[below].map((channel, i) => Math.round(channel + (stops[below + 1][i] - channel) * (place - below)));
    return `rgb(${mix})`;
  });
}

function median(values) {
  const sorted = values.filter((value) => !Number.isNaN(value)).sort();
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : NaN;
}

/**
 * Each cell shows whichever of its two extremes is further from the usual value, so neither a spike nor a drop is lost.
 * `usual` is by `row` (a layer's own history) or by `column` (the other ranks in that step).
 * `shades` run from 0 to 1, and `oddness` says how much a cell stands out.
 */
export function shade(grid, usualBy, isRelative) {
  const { columns, low, high } = grid;
  const rows = grid.names.length;
  const size = (cell) => (Math.abs(low[cell]) + Math.abs(high[cell])) / 2;
  const line = (length, cellAt) => median(new Float32Array(length).map((_, i) => size(cellAt(i))));
  const usual =
    usualBy === "row"
      ? grid.names.map((_, row) => line(columns, (column) => row * columns + column))
      : grid.first.map((_, column) => line(rows, (row) => row * columns + column));
  const values = new Float32Array(high.length);
  const ratios = new Float32Array(high.length);
  let [least, most, furthest] = [Infinity, 0, Math.log(LEAST_FACTOR)];
  for (let cell = 0; cell < high.length; cell++) {
    const base = usual[usualBy === "row" ? Math.floor(cell / columns) : cell % columns];
    const [a, b] = [Math.abs(low[cell]), Math.abs(high[cell])];
    // A signed value passes near zero all the time, which is no drop.
    const isLow = low[cell] < 0 ? a > b : a * b < base * base;
    const chosen = isLow ? a : b;
    values[cell] = isLow ? low[cell] : high[cell];
    ratios[cell] = chosen === base ? 0 : Math.max(-99, Math.min(99, Math.log(chosen / base)));
    if (chosen > 0 && chosen < least) least = chosen;
    if (chosen > most) most = chosen;
    if (Math.abs(ratios[cell]) > furthest) furthest = Math.abs(ratios[cell]);
  }
  const scale = isRelative ? relativeScale(furthest) : absoluteScale(least, most);
  const shades = (isRelative ? ratios : values).map((each) => Math.max(0, Math.min(1, scale.shadeOf(each))));
  const oddness = isRelative ? ratios.map(Math.abs) : values.map(Math.abs);
  return { isRelative, ratios, shades, oddness, ticks: scale.ticks };
}

function relativeScale(furthest) {
  const reach = Math.min(furthest, Math.log(MOST_FACTOR));
  const factor = figure(Math.exp(reach), 2);
  return { shadeOf: (ratio) => 0.5 + ratio / (2 * reach), ticks: [`÷${factor}`, "usual", `×${factor}`] };
}

function absoluteScale(least, most) {
  if (!(most > 30 * least)) {
    const top = most || 1;
    return { shadeOf: (value) => Math.abs(value) / top, ticks: [0, top / 2, top].map((each) => figure(each, 3)) };
  }
  const bottom = Math.max(least, most / 10 ** MOST_DECADES);
  const span = Math.log(most / bottom);
  const ticks = [bottom, Math.sqrt(bottom * most), most].map((each) => figure(each, 3));
  return { shadeOf: (value) => Math.log(Math.abs(value) / bottom) / span, ticks };
}
