// Rows by steps on a canvas, with the labels beside it. Only the rows in sight are drawn.

import { colour, fill, h } from "./dom.js";
import { figure, steps, whole } from "./format.js";
import { paletteOf, stopsOf } from "./shading.js";

const ROW = 18;
const LEAST_DRAG = 6;
const DOUBLE_CLICK_MILLISECONDS = 300;

export class Heatmap {
  #wasScrolled = false;
  #data = null;
  #cursor = null;
  #drag = null;
  #opening = 0;

  /** `actions` are `pick(source, step)`, `fold(id, isOpen)` and `zoom(first, last)`. */
  constructor(title, opens, actions) {
    this.actions = actions;
    this.help = `Click a cell for ${opens}, drag to zoom. Arrow keys move, Enter opens${actions.fold ? ", Space folds" : ""}.`;
    this.labels = h("div", { class: "labels" });
    this.canvas = h("canvas", {
      "aria-hidden": "true",
      onpointerdown: (event) => this.#press(event),
      onpointermove: (event) => this.#move(event),
      onpointerup: (event) => this.#release(event),
      onpointerleave: () => this.#point(null),
      ondblclick: () => {
        clearTimeout(this.#opening);
        actions.zoom();
      },
    });
    this.spacer = h("div", {}, h("div", { class: "window" }, this.labels, this.canvas));
    this.scroller = h(
      "div",
      {
        class: "scroller",
        tabindex: 0,
        role: "application",
        "aria-label": `${title}. ${this.help}`,
        onscroll: () => {
          this.#wasScrolled = this.scroller.scrollTop > 0;
          this.#draw();
        },
        onkeydown: (event) => this.#key(event),
      },
      this.spacer,
    );
    this.axis = h("div", { class: "axis" });
    this.legend = h("div", { class: "legend" });
    this.readout = h("div", { class: "readout", role: "status" });
    const footer = h("div", { class: "footer" }, this.readout, this.legend);
    // Until there is data, keys and clicks would have nothing to act on.
    this.element = h("div", { class: "heatmap", hidden: true }, this.axis, this.scroller, footer);
    new ResizeObserver(() => this.#draw()).observe(this.scroller);
  }

  /**
   * `data` has a `grid`, its `shading`, the `rows` to show (see tree.js), a name for each source, the `first` and
   * `last` step, the `spacing` of written steps, `alerts`, the `selected` source and step, the legend's `caption`, and
   * whether it `isZoomed`.
   */
  show(data) {
    this.element.hidden = false;
    // A browser forgets the position, with no event, while another view is shown.
    const hasLostPlace = this.#wasScrolled && this.scroller.scrollTop === 0;
    const isNewSelection =
      hasLostPlace || data.selected.step !== this.#data?.selected.step || data.names[data.selected.source] !== this.#data?.names[this.#data.selected.source];
    this.#wasScrolled &&= !hasLostPlace;
    this.#data = { ...data, palette: paletteOf(data.shading), edges: edgesOf(data) };
    if (!this.#isInside(this.#cursor)) this.#cursor = null;
    this.spacer.style.height = `${data.rows.length * ROW}px`;
    this.#showLegend();
    this.#showAxis();
    if (isNewSelection && this.#selectedRow() >= 0) this.#scrollTo(this.#selectedRow(), this.scroller.clientHeight / 2);
    this.#point(this.#cursor);
  }

  hide() {
    this.element.hidden = true;
  }

  #selectedRow() {
    return this.#data.rows.findIndex((row) => row.sources.includes(this.#data.selected.source));
  }

  #scrollTo(row, margin = 0) {
    const { scrollTop, clientHeight } = this.scroller;
    if (row * ROW < scrollTop) this.scroller.scrollTop = row * ROW - margin;
    else if ((row + 1) * ROW > scrollTop + clientHeight) this.scroller.scrollTop = (row + 1) * ROW - clientHeight + margin;
  }

  #share(step) {
    return (step - this.#data.first) / (this.#data.last + 1 - this.#data.first);
  }

  /** Of a row's sources, the cell that stands out most. -1 if none has one. */
  #cellOf(row, column) {
    const { grid, shading } = this.#data;
    let best = -1;
    for (const source of row.sources) {
      const cell = source * grid.columns + column;
      if (grid.bad[cell]) return cell;
      if (best < 0 ? shading.oddness[cell] >= 0 : shading.oddness[cell] > shading.oddness[best]) best = cell;
    }
    return best;
  }

  #draw() {
    if (!this.canvas.clientWidth) return;
    const { grid, shading, rows, palette, edges, selected } = this.#data;
    const [width, height, top] = [this.canvas.clientWidth, this.scroller.clientHeight, this.scroller.scrollTop];
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    this.canvas.parentElement.style.height = this.canvas.style.height = `${height}px`;
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const x = (step) => Math.round(this.#share(step) * width);
    const box = (row, column) => {
      const left = x(edges[column][0]);
      return [left, row * ROW - top, Math.max(1, x(edges[column][1]) - left), ROW - 1];
    };
    const [start, stop] = [Math.floor(top / ROW), Math.min(rows.length, Math.ceil((top + height) / ROW))];
    const [broken, zeros] = [[], []];
    for (let row = start; row < stop; row++) {
      for (let column = 0; column < grid.columns; column++) {
        const cell = this.#cellOf(rows[row], column);
        if (cell < 0) continue;
        if (grid.bad[cell]) broken.push(box(row, column));
        else if (shading.marksZeros && shading.values[cell] === 0) zeros.push(box(row, column));
        else {
          pen.fillStyle = palette[Math.round(shading.shades[cell] * (palette.length - 1))];
          pen.fillRect(...box(row, column));
        }
      }
    }
    pen.fillStyle = pen.createPattern(dots(), "repeat");
    for (const each of zeros) pen.fillRect(...each);
    pen.fillStyle = pen.createPattern(stripes(), "repeat");
    for (const [left, y, w, tall] of broken) pen.fillRect(Math.min(left, width - 5), y, Math.max(w, 5), tall);
    const chosen = this.#selectedRow();
    if (chosen >= 0 && selected.step >= this.#data.first && selected.step <= this.#data.last) {
      outline(pen, box(chosen, grid.columnOf(selected.step)));
    }
    if (this.#cursor) outline(pen, box(this.#cursor.row, this.#cursor.column));
    if (this.#drag) {
      pen.fillStyle = colour("selection");
      pen.fillRect(this.#drag.from, 0, this.#drag.to - this.#drag.from, height);
    }
    this.#showLabels(start, stop, chosen);
  }

  #showLabels(start, stop, chosen) {
    const rows = this.#data.rows.slice(start, stop);
    this.labels.style.translate = `0 ${start * ROW - this.scroller.scrollTop}px`;
    fill(this.labels, [start, chosen, rows.map((row) => [row.id, row.label, row.isOpen])], () =>
      rows.map((row, index) => {
        const current = () => this.#data.rows[start + index];
        const fold = h("span", { class: "fold", onclick: () => this.#fold(current()) }, { true: "▾", false: "▸" }[row.isOpen]);
        const name = h("span", { class: "name", onclick: () => this.#open(current()) }, row.label);
        const attributes = { title: row.id, style: `padding-left: ${12 * row.depth}px`, "aria-current": start + index === chosen && "true" };
        return h("div", attributes, fold, name);
      }),
    );
  }

  #showAxis() {
    const { first, last, alerts } = this.#data;
    const rough = Math.max(1, (last - first) / 7);
    const unit = 10 ** Math.floor(Math.log10(rough));
    const gap = [1, 2, 5, 10].map((each) => each * unit).find((each) => each >= rough);
    const at = (step) => `left: ${100 * this.#share(step + 0.5)}%`;
    const ticks = [];
    for (let step = Math.ceil(first / gap) * gap; step <= last && ticks.length < 12; step += gap) ticks.push(step);
    const marked = alerts.filter((alert) => alert.step >= first && alert.step <= last + 1).slice(0, 100).reverse();
    fill(this.axis, [first, last, marked], () => [
      h("span", { class: "corner" }, "step"),
      h(
        "div",
        {},
        ticks.map((step) => h("span", { class: "tick", style: at(step) }, whole(step))),
        marked.map((alert) =>
          h("span", { class: `mark ${alert.severity}`, style: at(Math.min(alert.step, last)), title: `${alert.rule}: ${alert.message}` }, "▼"),
        ),
      ),
    ]);
  }

  #showLegend() {
    const { shading, caption } = this.#data;
    const ramp = `background: linear-gradient(to right, ${stopsOf(shading)})`;
    fill(this.legend, [caption, ramp, shading.ticks, shading.marksZeros], () => [
      h("span", {}, caption),
      h("span", { class: "ramp" }, h("i", { style: ramp }), h("span", {}, shading.ticks.map((tick) => h("span", {}, tick)))),
      shading.marksZeros && h("span", { class: "key" }, h("i", { class: "dots" }), "exactly 0"),
      h("span", { class: "key" }, h("i", { class: "stripes" }), "NaN or Inf"),
    ]);
  }

  #point(cursor) {
    this.#cursor = cursor;
    this.readout.textContent = cursor ? this.#describe(cursor) : this.help;
    this.#draw();
  }

  #describe({ row, column }) {
    const { grid, shading, rows, names } = this.#data;
    const [cell, when] = [this.#cellOf(rows[row], column), steps(grid.first[column], grid.last[column])];
    if (cell < 0) return `${rows[row].id}, ${when}: no value`;
    const where = `${names[Math.floor(cell / grid.columns)]}, ${when}`;
    const values = grid.textOf(cell);
    if (grid.bad[cell]) return `${where}: ${values ?? "has NaN or Inf"}`;
    return `${where}: ${values}${shading.isRelative && Math.abs(shading.ratios[cell]) < 99 ? ` (×${figure(Math.exp(shading.ratios[cell]), 3)} of usual)` : ""}`;
  }

  #stepAt(offset) {
    const { first, last } = this.#data;
    return Math.max(first, Math.min(last, Math.floor(first + (offset / this.canvas.clientWidth) * (last + 1 - first))));
  }

  #cursorAt(event) {
    const row = Math.floor((event.offsetY + this.scroller.scrollTop) / ROW);
    return this.#data.rows[row] ? { row, column: this.#data.grid.columnOf(this.#stepAt(event.offsetX)) } : null;
  }

  #press(event) {
    if (event.button) return;
    clearTimeout(this.#opening);
    this.canvas.setPointerCapture(event.pointerId);
    this.#drag = { from: event.offsetX, to: event.offsetX };
  }

  #move(event) {
    if (this.#drag) this.#drag.to = event.offsetX;
    this.#point(this.#cursorAt(event));
  }

  #release(event) {
    const from = this.#drag?.from;
    this.#drag = null;
    if (from === undefined) return;
    const [left, right] = [from, event.offsetX].sort((a, b) => a - b);
    const cursor = this.#cursorAt(event);
    this.#point(null);
    if (right - left >= LEAST_DRAG) return this.actions.zoom(this.#stepAt(left), this.#stepAt(right));
    const open = () => this.element.isConnected && this.#isInside(cursor) && this.#open(this.#data.rows[cursor.row], cursor.column);
    // A double click zooms out, and must not open a cell on its way.
    if (this.#data.isZoomed) this.#opening = setTimeout(open, DOUBLE_CLICK_MILLISECONDS);
    else open();
  }

  #isInside(cursor) {
    return cursor !== null && cursor.row < this.#data.rows.length && cursor.column < this.#data.grid.columns;
  }

  #fold(row) {
    if (row.isOpen !== null) this.actions.fold(row.id, !row.isOpen);
  }

  #open(row, column) {
    const { grid, selected } = this.#data;
    if (!row.sources.length || (column === undefined && row.isOpen === false)) return this.#fold(row);
    const cell = column === undefined ? -1 : this.#cellOf(row, column);
    this.actions.pick(cell < 0 ? row.sources[0] : Math.floor(cell / grid.columns), grid.first[column] ?? selected.step);
  }

  #key(event) {
    const { grid, rows, selected } = this.#data;
    const { row, column } = this.#cursor ?? { row: Math.max(0, this.#selectedRow()), column: grid.columnOf(selected.step ?? Infinity) };
    const [far, page] = [event.shiftKey ? 10 : 1, Math.floor(this.scroller.clientHeight / ROW)];
    const move = {
      ArrowUp: [-far, 0], ArrowDown: [far, 0], ArrowLeft: [0, -far], ArrowRight: [0, far],
      PageUp: [-page, 0], PageDown: [page, 0], Home: [0, -Infinity], End: [0, Infinity],
    }[event.key];
    if (move) {
      const within = (value, count) => Math.max(0, Math.min(count - 1, value));
      const cursor = { row: within(row + move[0], rows.length), column: within(column + move[1], grid.columns) };
      this.#scrollTo(cursor.row);
      this.#point(cursor);
    } else if (event.key === "Enter") this.#open(rows[row], column);
    else if (event.key === " ") this.#fold(rows[row]);
    else return;
    event.preventDefault();
  }
}

/** A column reaches to the next one, as most steps are not written, but not across a gap in the run or into a fault. */
function edgesOf({ grid, spacing, last, alerts }) {
  const starts = grid.first.map((step) => step - (step % grid.width));
  const gaps = starts.slice(1).map((start, i) => start - starts[i]).sort((a, b) => a - b);
  const reach = 2 * Math.max(spacing, grid.width, gaps[gaps.length >> 1] ?? 0);
  const onsets = alerts.filter((alert) => alert.severity !== "note").map((alert) => alert.since).sort((a, b) => a - b);
  const nextOnset = (start) => onsets.find((step) => step >= start + grid.width) ?? Infinity;
  return starts.map((start, i) => [start, Math.min(starts[i + 1] ?? last + 1, start + reach, nextOnset(start))]);
}

/** A pattern as well as a colour, and a colour that neither scale has. */
function stripes() {
  const tile = h("canvas", { width: 6, height: 6 });
  const pen = tile.getContext("2d");
  pen.fillStyle = colour("nonfinite");
  pen.fillRect(0, 0, 6, 6);
  pen.fillStyle = "#fff";
  for (let i = 0; i < 6; i++) pen.fillRect(i, 5 - i, 1, 1);
  return tile;
}

function dots() {
  const tile = h("canvas", { width: 4, height: 4 });
  const pen = tile.getContext("2d");
  pen.fillStyle = colour("line");
  pen.fillRect(0, 0, 4, 4);
  pen.fillStyle = colour("text");
  pen.fillRect(1, 1, 1, 1);
  return tile;
}

function outline(pen, [left, top, width, height]) {
  for (const [style, thickness] of [["#fff", 4], ["#000", 2]]) {
    Object.assign(pen, { strokeStyle: style, lineWidth: thickness });
    pen.strokeRect(left - 1, top - 1, width + 2, height + 2);
  }
}
