// TensorBoard calls `render` in a frame of its own page.

import { Address } from "./address.js";
import { App } from "./app.js";
import { h } from "./dom.js";
import { Grid } from "./grid.js";

const GRIDS = ["scalars", "ranks", "layers"];

function unanswered() {
  throw new Error("TensorBoard does not answer. This page keeps trying.");
}

const server = {
  isLive: true,
  async ask(question, query = {}, signal) {
    const given = Object.entries(query).filter(([, value]) => value != null);
    const response = await fetch(`${question}?${new URLSearchParams(given)}`, { signal }).catch(unanswered);
    if (!response.ok && response.headers.get("Content-Type") !== "application/json") {
      throw new Error(`TensorBoard failed with status ${response.status}. Its log has the cause.`);
    }
    const answer = await response.json().catch(unanswered);
    if (!response.ok) throw new Error(answer.error);
    return GRIDS.includes(question) ? Grid.from(answer) : answer;
  },
};

export async function render() {
  const load = (href) => new Promise((onload) => document.head.append(h("link", { rel: "stylesheet", href, onload })));
  await Promise.all(["page/vendor/uplot.css", "page/style.css"].map(load));
  const outer = parent.document.body;
  const app = new App(server, new Address(parent, "p.trainermon."), () => outer.classList.contains("dark-mode"));
  new MutationObserver(() => app.applyTheme()).observe(outer, { attributeFilter: ["class"] });
}
