// TensorBoard calls `render` in a frame of its own page.

import { Address } from "./address.js";
import { App } from "./app.js";
import { h } from "./dom.js";
import { Grid } from "./grid.js";

const GRIDS = ["scalars", "ranks", "layers"];

const server = {
  isLive: true,
  async ask(question, query = {}) {
    const given = Object.entries(query).filter(([, value]) => value != null);
    const response = await fetch(`${question}?${new URLSearchParams(given)}`).catch(() => {
      throw new Error("TensorBoard does not answer. This page keeps trying.");
    });
    if (!response.ok) {
      const isOurs = response.headers.get("Content-Type") === "application/json";
      throw new Error(isOurs ? (await response.json()).error : `TensorBoard failed with status ${response.status}. Its log has the cause.`);
    }
    return GRIDS.includes(question) ? Grid.from(await response.json()) : response.json();
  },
};

export async function render() {
  const load = (href) => new Promise((onload) => document.head.append(h("link", { rel: "stylesheet", href, onload })));
  await Promise.all(["page/vendor/uplot.css", "page/style.css"].map(load));
  const outer = parent.document.body;
  const app = new App(server, new Address(parent, "p.trainermon."), () => outer.classList.contains("dark-mode"));
  new MutationObserver(() => app.applyTheme()).observe(outer, { attributeFilter: ["class"] });
}
