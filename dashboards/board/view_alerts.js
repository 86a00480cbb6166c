import { badge, evidenceOf, goButton, sentence, standstillOf, verdictCard } from "./alert_card.js";
import { fill, h } from "./dom.js";
import { counted, steps } from "./format.js";

export class AlertsView {
  static title = "Alerts";
  #unfolded = new Set();

  constructor(app) {
    this.app = app;
    this.element = h("div", { class: "page narrow" });
  }

  show({ summary }) {
    const { verdict, effects, others, unlisted, notes } = summary;
    fill(this.element, [verdict ?? summary.last, effects, others, notes, summary.kinds, summary.lastError, summary.hasRules, standstillOf(summary)], () => {
      const card = verdictCard(this.app, summary, true);
      if (effects.length) {
        const title = h("summary", {}, `${counted(effects.length, "effect")} of this cause`);
        card.append(this.#fold("effects", title, effects.map((alert) => this.#line(alert, summary))));
      }
      const section = (title, lines) => lines.length > 0 && h("section", { class: "card" }, h("h3", {}, title), lines);
      return [
        card,
        section(verdict ? "Also found" : "Notes", others.map((alert) => this.#line(alert, summary))),
        unlisted > 0 && h("small", {}, `${counted(unlisted, "more alert")}: trainermon diagnose --all lists them.`),
        section("The monitor said", notes.map((note) => h("p", {}, note))),
      ];
    });
  }

  /** Stays as the user left it while a live run adds to the list. */
  #fold(id, ...content) {
    const ontoggle = ({ target }) => this.#unfolded[target.open ? "add" : "delete"](id);
    return h("details", { open: this.#unfolded.has(id), ontoggle }, content);
  }

  #line(alert, summary) {
    const title = h("summary", {}, badge(alert), h("code", {}, alert.rule), sentence(alert));
    const advice = h("p", {}, `Seen in ${steps(alert.since, alert.last_step)}. `, h("b", {}, "Try: "), alert.advice);
    const id = JSON.stringify([alert.rule, alert.kind, alert.name, alert.step]);
    return h("div", { class: "alert" }, this.#fold(id, title, advice, evidenceOf(alert)), goButton(this.app, alert, summary));
  }
}
