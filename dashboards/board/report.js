// A report answers the pages' questions from what it carries: the whole run, and the steps around its alerts.

import { Address } from "./address.js";
import { App } from "./app.js";
import { bytesOf, Grid, kindOf, moduleOf, nameOf } from "./grid.js";

const packed = new Blob([bytesOf(document.getElementById("runs").textContent)]);
const runs = new Map(await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json());

function finestPart(run, { first = 0, last = Infinity, rank }, isOfRank) {
  const holds = (part) => part.first <= first && Math.min(last, run.summary.last) <= part.last;
  const parts = run.parts.slice(1).filter(holds);
  return parts.find((part) => !isOfRank || part.rank === (rank ?? null)) ?? run.parts[0];
}

/** Sums cannot be cut to other steps, as a grid can. */
function sumsOf(run, question, { first = 0, last = Infinity }) {
  const within = (from, to) => [Math.max(from, run.summary.first), Math.min(to, run.summary.last)].join();
  const part = run.parts.find((each) => within(each.first, each.last) === within(first, last));
  return { ...(part ?? run.parts[0])[question], ignoresZoom: !part };
}

const stored = {
  isLive: false,
  async ask(question, query = {}) {
    if (question === "runs") return [...runs.keys()];
    const run = runs.get(query.run);
    const within = (answer, isWanted = () => true) => Grid.from(answer).part(isWanted, query.first, query.last);
    if (question === "scalars") return within(finestPart(run, query, false).scalars);
    if (question === "ranks") return within(run.ranks[query.tag]);
    if (question === "waits" || question === "communication") return sumsOf(run, question, query);
    if (question !== "layers") return run[question];
    return within(finestPart(run, query, true).layers[query.stat], (key) =>
      query.kind ? kindOf(key) === query.kind : moduleOf(kindOf(key), nameOf(key), run.summary) === query.module,
    );
  },
};

const dark = matchMedia("(prefers-color-scheme: dark)");
const app = new App(stored, new Address(window, ""), () => dark.matches, { other: [...runs.keys()][1] });
dark.addEventListener("change", () => app.applyTheme());
