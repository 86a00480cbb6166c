// The frame around the views. It owns the selection, asks for the run's summary, and follows a live run.

import { gravestOf } from "./alert_card.js";
import { AlertsView } from "./view_alerts.js";
import { CommunicationView } from "./view_communication.js";
import { choice, explanation, fill, h } from "./dom.js";
import { counted, whole } from "./format.js";
import { LayersView } from "./view_layers.js";
import { Loader } from "./loader.js";
import { OverviewView } from "./view_overview.js";
import { RanksView } from "./view_ranks.js";

const VIEWS = { overview: OverviewView, layers: LayersView, ranks: RanksView, communication: CommunicationView, alerts: AlertsView };
const STATES = { live: "Live", paused: "Paused", ended: "Ended", stopped: "Stopped without closing", empty: "Empty" };

export class App {
  #views = new Map();
  /** For each view, the run whose data it holds, or null for a part of each of two. */
  #runsShown = new Map();
  #loader;
  #drawn = "";
  #runs = null;
  #run;
  #summaries = new Map();

  /** `source.ask(question, query, signal)` answers as the routes of monitor/board do. */
  constructor(source, address, isDark, defaults = {}) {
    Object.assign(this, { source, address, isDark });
    const read = () => withoutBlanks({ ...(address.read().run ? {} : defaults), ...address.read() });
    this.state = read();
    this.#loader = new Loader((signal, isPoll) => this.#load(signal, isPoll), (error) => this.#settle(error), source.isLive);
    this.#build();
    address.onChange(() => {
      this.state = read();
      this.#update();
    });
    this.applyTheme();
  }

  applyTheme() {
    document.documentElement.dataset.theme = this.isDark() ? "dark" : "light";
    this.redraw();
  }

  /** A key that is undefined or empty leaves the selection. */
  select(changes) {
    const isNewPage = "view" in changes && changes.view !== this.state.view;
    this.state = withoutBlanks({ run: this.#run, ...this.state, ...changes });
    this.address.write(this.state, isNewPage);
    this.#update();
  }

  zoom = (first, last) => this.select({ first, last });

  redraw() {
    this.#drawn = "";
    this.#update();
  }

  #build() {
    const place = { rank: undefined, name: undefined, step: undefined, first: undefined, last: undefined };
    this.run = choice("Run", (run) => this.select({ run, ...place }));
    this.other = choice("Overlay", (other) => this.select({ other }));
    this.tabs = Object.keys(VIEWS).map((view) => {
      const attributes = { role: "tab", onclick: () => this.select({ view }), onkeydown: (event) => this.#stepTabs(event) };
      return h("button", attributes, VIEWS[view].title, h("span", { class: "count" }));
    });
    const bound = (key) => {
      const onchange = ({ target }) => this.select({ [key]: target.value && Math.min(1e15 - 1, Math.max(0, Math.round(target.value))) });
      return h("input", { type: "number", min: 0, "aria-label": `${key} step`, onchange });
    };
    this.bounds = { first: bound("first"), last: bound("last") };
    this.reset = h("button", { class: "plain", onclick: () => this.zoom() }, "All");
    this.status = h("span", { class: "status" });
    this.problem = h("div", { class: "problem", role: "alert", hidden: true });
    this.main = h("main", { role: "tabpanel" });
    const steps = h("span", { class: "control" }, h("span", {}, "Steps"), this.bounds.first, "to", this.bounds.last, this.reset);
    const tools = h("div", { class: "tools" }, this.status, this.run.element, this.other.element, steps);
    document.body.append(h("header", {}, h("nav", { role: "tablist" }, this.tabs), tools), this.problem, this.main);
  }

  #stepTabs(event) {
    const next = this.tabs[this.tabs.indexOf(event.target) + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
    next?.focus();
    next?.click();
  }

  /** The controls follow the selection at once, and the data when it has come. */
  #update() {
    this.main.ariaBusy = "true";
    this.#showSelection();
    this.#loader.request();
  }

  #settle(error) {
    if (error) this.#drawn = "";
    this.main.ariaBusy = "false";
    Object.assign(this.problem, { hidden: !error, textContent: error?.message ?? "" });
  }

  async #load(signal, isPoll) {
    const askSource = async (question, query) => {
      const answer = await this.source.ask(question, query, signal);
      signal.throwIfAborted();
      return answer;
    };
    if (isPoll || !this.#runs) this.#runs = await askSource("runs");
    const { state } = this;
    const { view, run, other } = this.#showSelection();
    if (!this.#runs.length) return this.main.replaceChildren(noRuns());
    if (!this.#runs.includes(run)) throw new Error(`There is no run named “${run}” here. Choose another.`);
    const summaryOf = async (name) => (isPoll ? null : this.#summaries.get(name)) ?? askSource("summary", { run: name });
    const [own, overlay] = await Promise.allSettled([summaryOf(run), other && summaryOf(other)]);
    signal.throwIfAborted();
    if (own.reason) throw own.reason;
    this.#summaries = new Map([[run, own.value], ...(overlay.value ? [[other, overlay.value]] : [])]);
    if (this.#loader.isOutdated) return;
    await this.#draw(view, this.#contextOf(state, askSource));
    if (overlay.reason) throw overlay.reason;
  }

  async #draw(name, context) {
    const [view, [run]] = [this.#viewNamed(name), context.runs];
    this.#showStatus(run, context.summary, context.alerts);
    const signature = JSON.stringify([context.state, [...this.#summaries]]);
    if (signature === this.#drawn && !(VIEWS[name].showsAges && context.summary.state !== "ended")) return;
    this.#drawn = "";
    this.#runsShown.set(view, this.#holdsAnotherRun(view, run) ? null : run);
    this.#showSelection();
    await view.show(context);
    this.#runsShown.set(view, run);
    if (!this.#loader.isOutdated) this.#drawn = signature;
    this.#showSelection();
  }

  #viewNamed(name) {
    return this.#views.get(name) ?? this.#views.set(name, new VIEWS[name](this)).get(name);
  }

  #holdsAnotherRun(view, run) {
    return this.#runsShown.has(view) && this.#runsShown.get(view) !== run;
  }

  #contextOf(state, askSource) {
    const [runs, summaries] = [[...this.#summaries.keys()], [...this.#summaries.values()]];
    const [summary] = summaries;
    const asked = state.first > state.last ? { first: state.last, last: state.first } : { first: state.first, last: state.last };
    const rank = summary.ranks.length > 1 && summary.ranks.includes(state.rank) ? state.rank : undefined;
    const ask = (question, query) => askSource(question, { run: runs[0], ...asked, ...query });
    const askBoth = (question, query = {}) =>
      Promise.all(runs.map((run, i) => ask(question, { ...query, run, rank: summaries[i].ranks.find((each) => each === query.rank) })));
    const extentOf = (chosen) => {
      const first = Math.max(asked.first ?? 0, Math.min(...chosen.map((each) => each.first)));
      return { first, last: Math.max(first, Math.min(asked.last ?? Infinity, Math.max(...chosen.map((each) => each.last)))) };
    };
    const alerts = [summary.verdict, ...summary.effects, ...summary.others].filter(Boolean);
    const curves = { ...extentOf(summaries), alerts, step: state.step, isZoomed: isZoomed(state) };
    return { state, summary, runs, rank, alerts, isZoomed: isZoomed(state), ask, askBoth, ...extentOf([summary]), curves };
  }

  /** Gives the view, the run and the overlay that the selection stands for. */
  #showSelection() {
    const [{ state }, runs] = [this, this.#runs ?? []];
    const view = Object.hasOwn(VIEWS, state.view) ? state.view : "overview";
    const run = state.run ?? runs.find((each) => each === this.#run) ?? runs[0];
    const other = runs.find((each) => each === state.other && each !== run);
    if (run !== this.#run) {
      fill(this.status, null, () => null);
      this.tabs.at(-1).lastChild.textContent = "";
    }
    this.#run = run;
    this.#showChoices(view, runs, run, other);
    if (runs.length) this.#showView(this.#views.get(view), run);
    return { view, run, other };
  }

  #showView(view, run) {
    if (!view) return this.main.replaceChildren();
    if (this.main.firstChild !== view.element) this.main.replaceChildren(view.element);
    // Hidden in this way it keeps its size, which drawing needs.
    view.element.style.visibility = this.#holdsAnotherRun(view, run) ? "hidden" : "";
  }

  #showChoices(view, runs, run, other) {
    const { state } = this;
    const pairs = (names) => names.map((name) => [name, name]);
    this.run.show(pairs([...new Set([...runs, run ?? ""])]), run);
    this.other.show([["", "none"], ...pairs(runs.filter((each) => each !== run))], other);
    Object.keys(VIEWS).forEach((name, i) => Object.assign(this.tabs[i], { ariaSelected: name === view, tabIndex: name === view ? 0 : -1 }));
    for (const [key, input] of Object.entries(this.bounds)) {
      if (document.activeElement !== input) input.value = state[key] ?? "";
    }
    this.reset.disabled = !isZoomed(state);
  }

  #showStatus(run, summary, alerts) {
    const faults = alerts.filter((alert) => alert.severity !== "note");
    Object.assign(this.tabs.at(-1).lastChild, { textContent: faults.length || "", className: `count ${gravestOf(faults)?.severity ?? ""}` });
    this.bounds.first.placeholder = summary.first;
    this.bounds.last.placeholder = Math.max(summary.first, summary.last);
    const look = summary.pause ? "paused" : summary.state;
    const state = this.source.isLive ? STATES[look] : "Report";
    const facts = [this.run.element.hidden && run, state, summary.last >= 0 && `step ${whole(summary.last)}`];
    const [recorded, size] = [summary.ranks.length, Math.max(summary.ranks.length, summary.worldSize)];
    const ranks = size > 1 && counted(size, "rank") + (recorded < size ? `, ${whole(recorded)} recorded` : "");
    const text = [...facts, ranks].filter(Boolean).join(" · ");
    fill(this.status, text, () => [h("i", { class: this.source.isLive ? look : "ended" }), text]);
  }
}

const isZoomed = (state) => state.first !== undefined || state.last !== undefined;

function withoutBlanks(state) {
  return Object.fromEntries(Object.entries(state).filter(([, value]) => value !== undefined && value !== ""));
}

function noRuns() {
  return explanation(
    "No TrainerMon run in this log folder yet",
    "Start TensorBoard with --logdir set to a monitor’s output_dir, or to a folder above it. Links are not followed.",
    "A run appears here as soon as its first step ends.",
  );
}
