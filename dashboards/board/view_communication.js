import { bar, choice, explanation, fill, h, table, zoomNotice } from "./dom.js";
import { bytes, duration, shortSite, steps, whole } from "./format.js";
import { buildTree, visibleRows } from "./tree.js";

const SUMS = ["calls", "bytes", "seconds"];
const MAX_SITES = 50;

export class CommunicationView {
  static title = "Communication";
  #folds = new Map();

  constructor(app) {
    this.app = app;
    this.rank = choice("Rank", (rank) => app.select({ rank: Number(rank) }));
    [this.totals, this.tables] = [h("span", { class: "totals" }), h("div", { class: "stack" })];
    this.element = h("div", { class: "page" }, h("div", { class: "controls" }, this.rank.element, this.totals), this.tables);
  }

  async show({ summary, rank, ask }) {
    const answer = await ask("communication", { rank });
    const { rows } = answer;
    const total = sumOf(rows);
    this.rank.show(this.app.source.isLive ? summary.ranks.map((each) => [each, each]) : [], answer.rank);
    const spent = `${whole(total.calls)} calls, ${bytes(total.bytes)} and ${duration(total.seconds)} blocked`;
    const sampled = answer.steps <= answer.last - answer.first ? `, in the ${whole(answer.steps)} with recorded calls` : "";
    this.totals.textContent = rows.length ? `Rank ${answer.rank}, ${steps(answer.first, answer.last)}: ${spent}${sampled}.` : "";
    fill(this.tables, [rows, answer.ignoresZoom, [...this.#folds]], () => {
      if (!rows.length) {
        return explanation("No collectives in these steps", "They are recorded once torch.distributed has a process group, unless the config’s collectives key is false or its filters leave them out.");
      }
      const card = (title, content) => h("section", { class: "card" }, h("h3", {}, title), content);
      return [zoomNotice(answer), card("By call site", bySite(rows, total)), card("By module", this.#byModule(rows, total))];
    });
  }

  #byModule(rows, total) {
    const groups = [...groupBy(rows, (row) => row.module)].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    const tree = buildTree(groups.map(([module]) => module));
    const lines = visibleRows(tree, this.#folds, false).map((node) => {
      const own = node.below.flatMap((source) => groups[source][1]);
      const onclick = () => {
        this.#folds.set(node.id, !node.isOpen);
        this.app.redraw();
      };
      const attributes = { class: "node", style: `margin-left: ${16 * node.depth}px`, title: node.id };
      const name =
        node.isOpen === null
          ? h("span", attributes, h("span", { class: "fold" }), node.label)
          : h("button", { ...attributes, onclick, "aria-expanded": String(node.isOpen) }, h("span", { class: "fold" }, node.isOpen ? "▾" : "▸"), node.label);
      return [name, [...new Set(own.map((row) => row.op))].join(", "), ...cellsOf(sumOf(own), total)];
    });
    return table(["Module", "Ops", "Calls#", "Bytes#", "Blocked#"], lines);
  }
}

function groupBy(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) (groups.get(keyOf(row)) ?? groups.set(keyOf(row), []).get(keyOf(row))).push(row);
  return groups;
}

const sumOf = (rows) => Object.fromEntries([...SUMS, "unseen"].map((key) => [key, rows.reduce((sum, row) => sum + row[key], 0)]));

function cellsOf(sum, total) {
  const calls = whole(sum.calls) + (sum.unseen ? ` (${whole(sum.unseen)} not observed)` : "");
  return [calls, bar(sum.bytes / total.bytes, bytes(sum.bytes)), bar(sum.seconds / total.seconds, duration(sum.seconds))];
}

function bySite(rows, total) {
  const groups = [...groupBy(rows, (row) => JSON.stringify([row.site, row.op, row.phase])).values()];
  const sites = groups.map((calls) => ({ ...calls[0], ...sumOf(calls) })).sort((a, b) => b.seconds - a.seconds);
  const lines = sites.slice(0, MAX_SITES).map((each) => [h("code", { title: each.site }, shortSite(each.site)), each.op, each.phase, ...cellsOf(each, total)]);
  const more = sites.length > MAX_SITES && h("small", {}, `and ${whole(sites.length - MAX_SITES)} cheaper ones, which trainermon comm lists`);
  return [table(["Call site", "Op", "Phase", "Calls#", "Bytes#", "Blocked#"], lines), more];
}
