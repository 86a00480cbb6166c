import { bar, choice, explanation, fill, h, table, zoomNotice } from "./dom.js";
import { counted, duration, shortSite, steps, whole } from "./format.js";
import { Heatmap } from "./heatmap.js";
import { shade, usualByColumn } from "./shading.js";

const BLOCKED = "blocked_seconds";
const SCALES = [["relative", "relative to the other ranks"], ["absolute", "absolute"]];
const MAX_HEARTBEATS = 64;
const SEVERITIES = { failed: "error", dead: "error", silent: "error", stuck: "warning", waiting: "warning" };

export class RanksView {
  static title = "Ranks";
  static showsAges = true;
  #ranks = [];

  constructor(app) {
    this.app = app;
    this.tag = choice("Quantity", (tag) => app.select({ tag }));
    this.scale = choice("Scale", (scale) => app.select({ scale }));
    this.heatmap = new Heatmap("Ranks by step", "that rank’s layers", {
      pick: (source, step) => app.select({ view: "layers", rank: this.#ranks[source], step }),
      zoom: app.zoom,
    });
    [this.empty, this.waits, this.heartbeats] = [h("div"), h("div"), h("div")];
    this.controls = h("div", { class: "controls" }, this.tag.element, this.scale.element, h("small", {}, "Outliers come first."));
    this.element = h(
      "div",
      { class: "page" },
      h("section", { class: "card map short" }, this.controls, this.empty, this.heatmap.element),
      h("section", { class: "card" }, h("h3", {}, "Who waits for whom"), this.waits),
      h("section", { class: "card" }, h("h3", {}, "Last sign of life"), this.heartbeats),
    );
  }

  async show(context) {
    this.waits.parentElement.hidden = context.summary.ranks.length < 2;
    await Promise.all([this.#showMap(context), this.#showWaits(context), this.#showHeartbeats(context)]);
  }

  async #showMap({ state, summary, rank, first, last, alerts, isZoomed, ask }) {
    const tag = [state.tag, BLOCKED, "overview/step_seconds", ...summary.tags].find((each) => summary.tags.includes(each));
    const isRelative = state.scale !== "absolute";
    this.tag.show(summary.tags.map((each) => [each, each === BLOCKED ? "seconds blocked in collectives" : each]), tag);
    this.scale.show(SCALES, isRelative ? "relative" : "absolute");
    const all = [...summary.ranks, ...summary.missingRanks];
    this.controls.hidden = all.length < 2;
    const grid = all.length > 1 && tag ? await ask("ranks", { tag, columns: 400 }) : null;
    const why = grid?.names.length
      ? null
      : all.length > 1
        ? [`No value in ${steps(first, last)}`, "Choose more steps, or another quantity."]
        : ["There are no ranks to compare", "Only one rank has recorded this run. Under torchrun, each rank gets a row here."];
    fill(this.empty, why, () => why && explanation(...why));
    if (why) return this.heatmap.hide();
    this.#ranks = grid.names.map(Number);
    const names = grid.names.map((each) => `rank ${each}`);
    // The rank that is blocked least came last, so it is the one to stand out.
    const usual = usualByColumn(grid, tag === BLOCKED ? Infinity : undefined);
    const relative = shade(grid, usual, true);
    const blamed = summary.verdict?.ranks.length < all.length ? summary.verdict.ranks : [];
    const rows = all.map((each) => {
      const [id, row] = [`rank ${each}`, this.#ranks.indexOf(each)];
      const score = (row < 0 ? -1 : strangeness(grid, relative, row)) + 1e6 * blamed.includes(each);
      return { id, label: row < 0 ? `${id} (no value)` : id, depth: 0, isOpen: null, sources: row < 0 ? [] : [row], score };
    });
    this.heatmap.show({
      grid, names, first, last, alerts, isZoomed,
      shading: isRelative ? relative : shade(grid, usual, false),
      rows: rows.sort((a, b) => b.score - a.score),
      spacing: 1,
      selected: { source: this.#ranks.indexOf(rank), step: state.step },
      caption: isRelative ? "against the median rank" : "value",
    });
  }

  async #showWaits({ ask }) {
    if (this.waits.parentElement.hidden) return;
    const waits = await ask("waits");
    fill(this.waits, waits, () => {
      if (!waits.rows.length) return [zoomNotice(waits), explanation("No rank has waited for another", "No collective of two recorded ranks ended in these steps.")];
      const rows = waits.rows.map((row) => [
        `rank ${row.rank}`,
        row.waiting,
        bar(row.share, `${Math.round(100 * row.share)}%`),
        duration(row.seconds),
        h("code", { title: row.site }, `${row.op} at ${shortSite(row.site)}`),
      ]);
      const note = `In ${steps(waits.first, waits.last)}. The rank that is blocked least in a collective came last.`;
      return [zoomNotice(waits), table(["Comes last", "Kept waiting", "Share of all waiting#", "Each waits, a step#", "Mostly in"], rows), h("small", {}, note)];
    });
  }

  async #showHeartbeats({ ask }) {
    const beats = await ask("heartbeats");
    const rows = beats.slice(0, MAX_HEARTBEATS).map((beat) => ({ ...beat, age: beat.age < 2 ? "now" : `${duration(Math.round(beat.age))} ago` }));
    fill(this.heartbeats, [rows, beats.length], () => {
      if (!beats.length) return explanation("No heartbeat", "Each monitored rank writes one every second into its folder. This run’s are gone.");
      const cells = rows.map((beat) => [
        `rank ${beat.rank}`,
        h("span", { class: `badge ${SEVERITIES[beat.state] ?? "note"}` }, beat.state),
        whole(beat.step),
        beat.age,
        beat.host,
        beat.call,
        h("code", { title: beat.where }, shortSite(beat.where)),
      ]);
      const more = beats.length > rows.length && h("small", {}, `and ${counted(beats.length - rows.length, "more rank")}, none in a worse state`);
      return [table(["Rank", "State", "In step#", "Heartbeat", "Host", "Last collective", "Where"], cells), more];
    });
  }
}

/** The root mean square of how far a rank is from the others, so that both a lasting and a single deviation count. */
function strangeness(grid, shading, row) {
  let sum = 0;
  for (let cell = row * grid.columns; cell < (row + 1) * grid.columns; cell++) {
    sum += grid.bad[cell] ? 100 : Math.min(shading.oddness[cell] || 0, 5) ** 2;
  }
  return Math.sqrt(sum / grid.columns);
}
