import { STEPS_AROUND } from "./alert_card.js";
import { Chart, curvesOf } from "./chart.js";
import { choice, explanation, fill, h } from "./dom.js";
import { steps } from "./format.js";
import { kindOf, moduleOf, nameOf } from "./grid.js";
import { Heatmap } from "./heatmap.js";
import { shade, usualByRow } from "./shading.js";
import { buildTree, unfoldTo, visibleRows } from "./tree.js";

const SCALES = [["", "absolute"], ["relative", "relative to its own history"]];
const SIGNED = ["min", "max", "mean"];
/** A history has at least so many steps, and at most so many written ones are fetched for it. */
const LEAST_HISTORY = 10;
const MOST_HISTORY = 20;

export class LayersView {
  static title = "Layers";
  #folds = new Map();
  #charts = new Map();
  #loaded = { signature: "" };
  #revealed = null;
  #summary = null;

  constructor(app) {
    this.app = app;
    this.kind = choice("Kind", (kind) => app.select({ kind, name: this.#renamed(app.state.name, this.#kindIn(app.state), kind) }));
    this.stat = choice("Statistic", (stat) => app.select({ stat }));
    this.scale = choice("Scale", (scale) => app.select({ scale }));
    this.rank = choice("Rank", (rank) => app.select({ rank: rank && Number(rank) }));
    this.search = h("input", { type: "search", placeholder: "Search layers", "aria-label": "Search layers", oninput: () => app.select({ search: this.search.value }) });
    this.heatmap = new Heatmap("Layers by step", "its curves", {
      pick: (source, step) => {
        // The map may still be that of the kind before.
        const kind = this.#kindIn(app.state);
        app.select({ kind, name: this.#renamed(this.#loaded.names[source], this.#loaded.kind, kind), step });
      },
      fold: (id, isOpen) => {
        this.#folds.set(id, isOpen);
        app.redraw();
      },
      zoom: app.zoom,
    });
    this.notice = h("div", { class: "notice" });
    this.empty = h("div");
    this.title = h("h2");
    this.curves = h("div", { class: "stack" });
    const close = h("button", { class: "plain", "aria-label": "Close the curves", onclick: () => app.select({ name: undefined, step: undefined }) }, "✕");
    this.side = h("aside", { hidden: true }, h("div", { class: "heading" }, this.title, close), this.curves);
    const controls = h("div", { class: "controls" }, [this.kind, this.stat, this.scale, this.rank].map((each) => each.element), this.search);
    const map = h("section", { class: "card map" }, controls, this.notice, this.empty, this.heatmap.element);
    this.element = h("div", { class: "split" }, map, this.side);
  }

  async show(context) {
    const { state, summary, rank } = context;
    this.#summary = summary;
    const [kinds, kind] = [Object.keys(summary.kinds), this.#kindIn(state)];
    const stats = summary.kinds[kind] ?? ["rms"];
    const stat = [state.stat, "rms", ...stats].find((each) => stats.includes(each));
    this.kind.show(kinds.map((each) => [each, each]), kind);
    this.stat.show(stats.map((each) => [each, each]), stat);
    this.scale.show(SCALES, state.scale === "relative" ? state.scale : "");
    const ranks = !this.app.source.isLive ? [rank].filter((each) => each !== undefined) : summary.ranks.length > 1 ? summary.ranks : [];
    this.rank.show([["", "whole job"], ...ranks.map((each) => [each, each])], rank);
    if (document.activeElement !== this.search) this.search.value = state.search ?? "";
    this.side.hidden = !(state.name && kind);
    await Promise.all([this.#showMap(context, kind, stat), this.side.hidden || this.#showCurves(context, kind, stat)]);
  }

  /** The open module stays open, though some kinds have rows for modules and others for parameters. */
  #renamed(name, kind, newKind) {
    const [was, is] = [kind, newKind].map((each) => this.#summary.parameterKinds.includes(each));
    if (!name || was === is) return name;
    return moduleOf(kind, name, this.#summary) + (is ? ".weight" : "");
  }

  #kindIn(state) {
    const kinds = Object.keys(this.#summary.kinds);
    return [state.kind, "activation", "grad", ...kinds].find((each) => kinds.includes(each));
  }

  /** Folding, searching and picking need no new data. */
  async #load(context, kind, stat) {
    const { state, summary, runs, rank, first, last, ask } = context;
    const signature = JSON.stringify([runs[0], summary.last, summary.bytes, summary.writtenAt, rank, first, last, kind, stat]);
    if (signature !== this.#loaded.signature) {
      // So many that each has two pixels, also with the curves open.
      const columns = Math.min(1000, Math.max(100, Math.floor((this.element.clientWidth - 680) / 2)));
      const grid = Object.assign(await ask("layers", { kind: kind ?? "", stat, rank, columns }), { stat });
      this.#loaded = { signature, grid, kind, names: grid.names.map(nameOf), shadings: {} };
    }
    const [loaded, isRelative] = [this.#loaded, state.scale === "relative"];
    if (!loaded.shadings[isRelative]) {
      const history = await historyOf(loaded, context, isRelative);
      const usualIn = steps(history.first[0] ?? first, history.last.at(-1) ?? last);
      loaded.shadings[isRelative] = { ...shade(loaded.grid, usualByRow(loaded.grid, history), isRelative), usualIn };
    }
    return { ...loaded, shading: loaded.shadings[isRelative] };
  }

  async #showMap(context, kind, stat) {
    const { state, summary, rank, first, last, alerts, isZoomed } = context;
    const { grid, names, shading } = await this.#load(context, kind, stat);
    const source = sourceOf(state.name, names);
    if (source >= 0 && this.#revealed !== names[source]) unfoldTo((this.#revealed = names[source]), this.#folds);
    const words = (state.search ?? "").toLowerCase().split(/[\s*]+/).filter(Boolean);
    const matching = [...names.keys()].filter((each) => words.every((word) => names[each].toLowerCase().includes(word)));
    const rows = visibleRows(buildTree(matching.map((each) => names[each])), words.length ? new Map() : this.#folds, words.length > 0);
    for (const row of rows) row.sources = row.sources.map((each) => matching[each]);

    const isSubstitute = summary.ranks.length > 1 && grid.rank !== (rank ?? null);
    const reason = summary.hasAllRanks
      ? "the whole job’s are too many to join at once. Zoom in, or choose a rank"
      : "only some ranks were recorded, so there is no whole job to show";
    const substitute = this.app.source.isLive
      ? `These are rank ${grid.rank}’s rows, as ${reason}.`
      : `For these steps the report has ${grid.rank === null ? "the whole job" : `rank ${grid.rank}`} only.`;
    const notices = [...(isSubstitute ? [substitute] : []), ...grid.notes];
    fill(this.notice, notices, () => notices.map((text) => h("p", {}, text)));
    const why = rows.length ? null : whyEmpty(context, kind, names);
    fill(this.empty, why, () => why && explanation(...why));
    if (why) return this.heatmap.hide();
    const quantity = `${Object.keys(summary.kinds).length > 1 ? "" : `${kind} `}${SIGNED.includes(stat) ? `|${stat}|` : stat}`;
    const caption = shading.isRelative ? `${quantity}, against its median in ${shading.usualIn}` : quantity;
    const selected = { source, step: state.step };
    this.heatmap.show({ grid, shading, rows, names, first, last, spacing: summary.spacing, alerts, selected, caption, isZoomed });
  }

  async #showCurves({ state, summary, runs, rank, askBoth, curves }, kind, stat) {
    const module = moduleOf(kind, state.name, summary);
    const grids = (await askBoth("layers", { module, stat, rank, columns: 200 })).map((grid) => Object.assign(grid, { stat }));
    const isShown = (each) => Object.hasOwn(summary.kinds, each) && summary.kinds[each].includes(stat);
    const kinds = [...new Set([kind, ...grids[0].names.map(kindOf).filter(isShown)])];
    // In a narrow window the curves are below the map.
    if (this.title.textContent !== module) requestAnimationFrame(() => this.curves.firstChild?.scrollIntoView({ block: "nearest" }));
    this.title.textContent = module;
    const titles = kinds.map((each) => `${each} ${stat}`);
    for (const [title, chart] of this.#charts) {
      if (!titles.includes(title) && this.#charts.delete(title)) chart.destroy();
    }
    const charts = titles.map((title) => this.#charts.get(title) ?? this.#charts.set(title, new Chart(title, 120, this.app.zoom)).get(title));
    fill(this.curves, titles, () => charts.map((chart) => chart.element));
    const labelOf = (key) => (nameOf(key).startsWith(`${module}.`) ? nameOf(key).slice(module.length + 1) : nameOf(key));
    const byKind = new Map(kinds.toSorted().map((each) => [each, curvesOf(grids, runs, (key) => kindOf(key) === each, labelOf)]));
    // Kinds list their parameters in different orders, and each should keep its colour.
    const labels = [...new Set([...byKind.values()].flat().map((curve) => curve.label))];
    charts.forEach((chart, i) => chart.show(byKind.get(kinds[i]).map((curve) => ({ ...curve, hue: labels.indexOf(curve.label) })), curves));
  }
}

/** The steps before a fault that fills much of the view, or else before the zoom. A median over the fault would make it the usual. */
async function historyOf({ grid, kind }, { summary, alerts, first, last, ask }, mayAsk) {
  const hasPast = (step) => step >= summary.first + LEAST_HISTORY;
  // Some rules tell of a lasting change only once.
  const fillsMuch = (alert) => Math.min(last, alert.last_step + STEPS_AROUND) - Math.max(first, alert.since) > (last - first) / 4;
  const onsets = alerts.filter((alert) => alert.severity !== "note" && hasPast(alert.since) && fillsMuch(alert)).map((alert) => alert.since);
  // To crop a warm-up is not to ask for it as the measure.
  if (!onsets.length && last - first > first - summary.first) return grid;
  const end = onsets.length ? Math.min(...onsets) : first;
  if (end >= first + LEAST_HISTORY) return grid.part(() => true, first, end - 1);
  if (!(mayAsk && hasPast(end) && grid.columns)) return grid;
  const before = { first: Math.max(0, end - MOST_HISTORY * summary.spacing), last: end - 1 };
  const earlier = await ask("layers", { kind, stat: grid.stat, rank: grid.rank, columns: 100, ...before });
  // One rank's rows are no measure for the whole job's.
  return earlier.rank === grid.rank ? earlier : grid;
}

/** An alert names a module or a parameter, whose rows may be `name:0` or `name:exp_avg`. */
function sourceOf(name, names) {
  return names.includes(name) ? names.indexOf(name) : names.findIndex((each) => each.startsWith(`${name}:`));
}

function whyEmpty({ state, summary, first, last }, kind, names) {
  if (!kind) {
    return ["No per-layer rows yet", "They appear when the first measured step ends. The config’s activations, gradients, weights and optimizer keys turn them on."];
  }
  if (names.length) return [`No layer matches “${state.search}”`, "A layer matches if its name has every word."];
  return [`No ${kind} rows in ${steps(first, last)}`, `The run has ${steps(summary.first, summary.last)}, and after its first 100 steps it writes rows every ${summary.spacing}. Choose more steps.`];
}
