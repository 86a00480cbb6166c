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

/** The two middle values, which are the same one if their number is odd. */
function middleOf(values) {
  const sorted = values.filter((value) => !Number.isNaN(value)).sort();
  return [sorted[(sorted.length - 1) >> 1] ?? NaN, sorted[sorted.length >> 1] ?? NaN];
}

function sizesOf({ low, high }, length, cellAt) {
  return new Float32Array(length).map((_, i) => (Math.abs(low[cellAt(i)]) + Math.abs(high[cellAt(i)])) / 2);
}

/** Each row's median in `history`, or in the grid itself if it has none there. */
export function usualByRow(grid, history) {
  const median = (of, row) => middleOf(sizesOf(of, of.columns, (column) => row * of.columns + column))[0];
  const earlier = new Map(history.names.map((name, row) => [name, median(history, row)]).filter(([, value]) => value >= 0));
  const usual = grid.names.map((name, row) => earlier.get(name) ?? median(grid, row));
  return (cell) => usual[Math.floor(cell / grid.columns)];
}

/**
 * Each column's median. Of two middle values it is the one nearer to `level`, by default the level over time: their
 * mean would make the sound one of two ranks look the stranger.
 */
export function usualByColumn(grid, level) {
  const middles = grid.first.map((_, column) => middleOf(sizesOf(grid, grid.names.length, (row) => row * grid.columns + column)));
  level ??= middleOf(Float32Array.from(middles.flat()))[0];
  const usual = middles.map(([lower, upper]) => (lower * upper < level * level ? upper : lower));
  return (cell) => usual[cell % grid.columns];
}

/**
 * Each cell shows whichever of its two extremes is further from the usual value, so neither a spike nor a drop is lost.
 * `shades` run from 0 to 1, and `oddness` says how much a cell stands out.
 */
export function shade({ low, high }, usualOf, isRelative) {
  const values = new Float32Array(high.length);
  const ratios = new Float32Array(high.length);
  let [least, most, furthest] = [Infinity, 0, Math.log(LEAST_FACTOR)];
  for (let cell = 0; cell < high.length; cell++) {
    const base = usualOf(cell);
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
  // Folding must not hide a layer that has dropped to zero.
  const oddness = isRelative ? ratios.map(Math.abs) : values.map((value, cell) => (value === 0 && ratios[cell] ? Infinity : Math.abs(value)));
  return { isRelative, values, ratios, shades, oddness, marksZeros: !isRelative && values.includes(0), ticks: scale.ticks };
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
