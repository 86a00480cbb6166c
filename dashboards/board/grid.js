// Names by columns of steps. A cell has the lowest and highest value of its steps, and says if one was not finite.

import { figure } from "./format.js";

const COUNTS = ["count", "nans", "infs"];

export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

export class Grid {
  static from(answer) {
    const high = new Float32Array(bytesOf(answer.high).buffer);
    const low = answer.low == null ? high : new Float32Array(bytesOf(answer.low).buffer);
    const bits = bytesOf(answer.bad);
    const bad = new Uint8Array(high.length);
    for (let i = 0; i < bad.length; i++) bad[i] = (bits[i >> 3] >> (i & 7)) & 1;
    return Object.assign(new Grid(), answer, { low, high, bad });
  }

  get columns() {
    return this.first.length;
  }

  hasCell(cell) {
    return this.bad[cell] === 1 || !Number.isNaN(this.high[cell]);
  }

  /** Null if its values were not finite, unless the statistic counts those. */
  textOf(cell) {
    if (this.bad[cell] && !COUNTS.includes(this.stat)) return null;
    return [...new Set([this.low[cell], this.high[cell]].map((each) => figure(each)))].join(" to ");
  }

  /** The column that holds `step`, or else the last one before it, or else the first. */
  columnOf(step) {
    return Math.max(0, this.first.findLastIndex((first) => first - (first % this.width) <= step));
  }

  /** The wanted names within the steps, less the columns in which they have nothing. */
  part(isWanted, first = 0, last = Infinity) {
    const rows = [...this.names.keys()].filter((row) => isWanted(this.names[row]));
    const columns = [...this.first.keys()].filter(
      (column) =>
        this.last[column] >= first &&
        this.first[column] <= last &&
        rows.some((row) => this.hasCell(row * this.columns + column)),
    );
    const take = (cells) => {
      const taken = new cells.constructor(rows.length * columns.length);
      rows.forEach((row, r) => {
        for (let c = 0; c < columns.length; c++) taken[r * columns.length + c] = cells[row * this.columns + columns[c]];
      });
      return taken;
    };
    return Object.assign(new Grid(), this, {
      names: rows.map((row) => this.names[row]),
      first: columns.map((column) => this.first[column]),
      last: columns.map((column) => this.last[column]),
      low: take(this.low),
      high: take(this.high),
      bad: take(this.bad),
    });
  }
}

/** Of `kind/name`. */
export const kindOf = (key) => key.slice(0, key.indexOf("/"));
export const nameOf = (key) => key.slice(key.indexOf("/") + 1);

/** As `module_of` in monitor/board/layers.py. */
export function moduleOf(kind, name, summary) {
  const base = name.split(":")[0];
  return summary.parameterKinds.includes(kind) ? base.slice(0, Math.max(0, base.lastIndexOf("."))) || "(root)" : base;
}
