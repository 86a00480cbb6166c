// TensorBoard calls `render` in a frame of its own page.

import { Address } from "./address.js";
import { App } from "./app.js";
import { h } from "./dom.js";
import { Grid } from "./grid.js";

const GRIDS = ["scalars", "ranks", "layers"];
const RETRY_MILLISECONDS = 1000;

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

/** Tries until it has come, as nothing can be drawn without it. */
function loadStyle(href) {
  return new Promise((onload) => {
    const onerror = ({ target }) => {
      target.remove();
      setTimeout(() => onload(loadStyle(href)), RETRY_MILLISECONDS);
    };
    document.head.append(h("link", { rel: "stylesheet", href, onload, onerror }));
  });
}

export async function render() {
  await Promise.all(["page/vendor/uplot.css", "page/style.css"].map(loadStyle));
  const outer = parent.document.body;
  const app = new App(server, new Address(parent, "p.trainermon."), () => outer.classList.contains("dark-mode"));
  new MutationObserver(() => app.applyTheme()).observe(outer, { attributeFilter: ["class"] });
}
