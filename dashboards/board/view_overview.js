import { standstillOf, verdictCard } from "./alert_card.js";
import { Chart, curvesOf } from "./chart.js";
import { fill, h } from "./dom.js";

const CHARTS = {
  Loss: /^overview\/(?!lr\/)(.*[^a-z])?loss(es)?(?![a-z]|.(scale|weight|coef))/i,
  "Gradient norm": /^overview\/grad_norm(\/rank\d+)?$/,
  "Learning rate": /^overview\/lr(\/.*)?$/,
  "Step time, in seconds": /^overview\/step_seconds$/,
};

export class OverviewView {
  static title = "Overview";

  constructor(app) {
    this.app = app;
    this.verdict = h("div");
    this.remarks = h("small");
    this.charts = Object.entries(CHARTS).map(([title, tags]) => [new Chart(title, 210, app.zoom), tags]);
    this.element = h("div", { class: "page" }, this.verdict, h("div", { class: "pairs" }, this.charts.map(([chart]) => chart.element)), this.remarks);
  }

  async show({ state, summary, runs, askBoth, curves }) {
    const { verdict, effects, laterFindings, lastError, hasRules, first, last, kinds } = summary;
    const shown = [verdict, effects, laterFindings, lastError, hasRules, kinds, !verdict && [first, last], standstillOf(summary)];
    fill(this.verdict, shown, () => verdictCard(this.app, summary, false));
    this.remarks.textContent = summary.remarks.join(" ");
    const grids = await askBoth("scalars", { columns: 500 });
    // A step that was picked in another view must not keep the figures from following the job.
    const step = state.last === undefined ? undefined : state.step;
    for (const [chart, tags] of this.charts) {
      chart.show(curvesOf(grids, runs, (tag) => tags.test(tag), (tag) => tag.replace("overview/", "")), { ...curves, step });
    }
  }
}
