// The frame around the views. It owns the selection, asks for the run's summary, and follows a live run.

import { AlertsView } from "./view_alerts.js";
import { CommunicationView } from "./view_communication.js";
import { choice, explanation, fill, h } from "./dom.js";
import { counted, whole } from "./format.js";
import { LayersView } from "./view_layers.js";
import { OverviewView } from "./view_overview.js";
import { RanksView } from "./view_ranks.js";

const VIEWS = { overview: OverviewView, layers: LayersView, ranks: RanksView, communication: CommunicationView, alerts: AlertsView };
const POLL_MILLISECONDS = 2000;
/** The server shares a machine with training, so a view that is slow to load is refreshed less often. */
const REST_FACTOR = 5;
const STATES = { live: "Live", ended: "Ended", stopped: "Stopped without closing", empty: "Empty" };

export class App {
  #views = new Map();
  #isBusy = false;
  #isOutdated = false;
  #timer = 0;
  #drawn = "";
  #known = null;

  /** `source.ask(question, query)` answers as the routes of monitor/board do. */
  constructor(source, address, isDark, defaults = {}) {
    Object.assign(this, { source, address, isDark });
    this.state = withoutBlanks({ ...(address.read().run ? {} : defaults), ...address.read() });
    this.#build();
    address.onChange(() => {
      this.state = address.read();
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
    this.state = withoutBlanks({ run: this.#known?.run, ...this.state, ...changes });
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

  /** One load at a time. Whatever is asked for meanwhile is loaded next. */
  async #update(isPoll = false) {
    this.#isOutdated = true;
    if (this.#isBusy) return;
    this.#isBusy = true;
    clearTimeout(this.#timer);
    const started = performance.now();
    while (this.#isOutdated) {
      this.#isOutdated = false;
      if (!isPoll) this.main.ariaBusy = "true";
      try {
        await this.#load(this.state, isPoll);
        this.problem.hidden = true;
      } catch (error) {
        this.#drawn = "";
        this.#known = null;
        if (!isPoll) this.main.replaceChildren();
        Object.assign(this.problem, { hidden: false, textContent: error.message });
      }
      isPoll = false;
    }
    this.main.ariaBusy = "false";
    this.#isBusy = false;
    this.#poll(Math.max(POLL_MILLISECONDS, Math.min(30_000, REST_FACTOR * (performance.now() - started))));
  }

  #poll(delay) {
    if (!this.source.isLive) return;
    // TensorBoard keeps the frame of a tab that the user has left, with no size.
    const poll = () => (document.hidden || !document.body.offsetWidth ? this.#poll(500) : this.#update(true));
    this.#timer = setTimeout(poll, delay);
  }

  async #load(state, isPoll) {
    const view = Object.hasOwn(VIEWS, state.view) ? state.view : "overview";
    const isKnown = this.#known && !isPoll;
    const runs = isKnown ? this.#known.runs : await this.source.ask("runs");
    const run = state.run ?? runs.find((each) => each === this.#known?.run) ?? runs[0];
    const other = runs.find((each) => each === state.other && each !== run);
    this.#showChoices(state, view, runs, run, other);
    if (!runs.length) return this.main.replaceChildren(noRuns());
    if (!runs.includes(run)) throw new Error(`There is no run named “${run}” here. Choose another.`);
    const known = isKnown ? this.#known.summaries : new Map();
    const names = other ? [run, other] : [run];
    const summaries = await Promise.all(names.map((name) => known.get(name) ?? this.source.ask("summary", { run: name })));
    this.#known = { runs, run, summaries: new Map(names.map((name, i) => [name, summaries[i]])) };
    const context = this.#contextOf(state, names, summaries);
    this.#showStatus(context);
    const signature = JSON.stringify([state, names, summaries]);
    if (signature === this.#drawn && !(VIEWS[view].showsAges && context.summary.state !== "ended")) return;
    if (!this.#views.has(view)) this.#views.set(view, new VIEWS[view](this));
    const shown = this.#views.get(view);
    if (this.main.firstChild !== shown.element) this.main.replaceChildren(shown.element);
    await shown.show(context);
    this.#drawn = signature;
  }

  #contextOf(state, runs, summaries) {
    const [summary] = summaries;
    const asked = state.first > state.last ? { first: state.last, last: state.first } : { first: state.first, last: state.last };
    const rank = summary.ranks.length > 1 && summary.ranks.includes(state.rank) ? state.rank : undefined;
    const ask = (question, query) => this.source.ask(question, { run: runs[0], ...asked, ...query });
    const askBoth = (question, query = {}) =>
      Promise.all(runs.map((run, i) => ask(question, { ...query, run, rank: summaries[i].ranks.find((each) => each === query.rank) })));
    const extentOf = (chosen) => {
      const first = Math.max(asked.first ?? 0, Math.min(...chosen.map((each) => each.first)));
      return { first, last: Math.max(first, Math.min(asked.last ?? Infinity, Math.max(...chosen.map((each) => each.last)))) };
    };
    const alerts = [summary.verdict, ...summary.effects, ...summary.others].filter(Boolean);
    const curves = { ...extentOf(summaries), alerts, step: state.step };
    return { state, summary, runs, rank, alerts, ask, askBoth, ...extentOf([summary]), curves };
  }

  #showChoices(state, view, runs, run, other) {
    const pairs = (names) => names.map((name) => [name, name]);
    this.run.show(pairs([...new Set([...runs, run ?? ""])]), run);
    this.other.show([["", "none"], ...pairs(runs.filter((each) => each !== run))], other);
    Object.keys(VIEWS).forEach((name, i) => Object.assign(this.tabs[i], { ariaSelected: name === view, tabIndex: name === view ? 0 : -1 }));
    for (const [key, input] of Object.entries(this.bounds)) {
      if (document.activeElement !== input) input.value = state[key] ?? "";
    }
    this.reset.disabled = state.first === undefined && state.last === undefined;
  }

  #showStatus({ summary, alerts, runs }) {
    const faults = alerts.filter((alert) => alert.severity !== "note");
    Object.assign(this.tabs.at(-1).lastChild, { textContent: faults.length || "", className: `count ${summary.verdict?.severity ?? ""}` });
    this.bounds.first.placeholder = summary.first;
    this.bounds.last.placeholder = Math.max(summary.first, summary.last);
    const state = this.source.isLive ? STATES[summary.state] : "Report";
    const facts = [this.run.element.hidden && runs[0], state, summary.last >= 0 && `step ${whole(summary.last)}`];
    const text = [...facts, summary.ranks.length > 1 && counted(summary.ranks.length, "rank")].filter(Boolean).join(" · ");
    fill(this.status, text, () => [h("i", { class: this.source.isLive ? summary.state : "ended" }), text]);
  }
}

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
