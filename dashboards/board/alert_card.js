// An alert in words, and the way to its place.

import { h } from "./dom.js";
import { counted, steps, whole } from "./format.js";

/** As ALERT_STEPS in monitor/board/report.py, which keeps these steps in full. */
export const STEPS_AROUND = 30;

/** The selection that shows where an alert was raised, and a name for it. */
function placeOf(alert, summary) {
  const isSomeRanks = alert.ranks.length > 0 && alert.ranks.length < summary.ranks.length;
  const around = { first: Math.max(0, alert.step - STEPS_AROUND), last: alert.step + STEPS_AROUND };
  const when = { step: alert.step, rank: isSomeRanks ? alert.ranks[0] : undefined, ...around };
  const kind = alert.kind === "module" ? "activation" : alert.kind;
  if (Object.hasOwn(summary.kinds, kind) && alert.name) {
    return [`Show ${alert.name}`, { view: "layers", kind, name: alert.name, search: undefined, ...when }];
  }
  if (summary.ranks.length > 1 && (isSomeRanks || alert.kind === "collective")) {
    return ["Show the ranks", { view: "ranks", tag: alert.kind === "scalar" ? alert.name : undefined, ...when }];
  }
  return ["Show the curves", { view: "overview", ...when, rank: undefined }];
}

export const badge = (alert) => h("span", { class: `badge ${alert.severity}` }, alert.severity);
export const sentence = (alert) => `Step ${whole(alert.step)}, ${alert.ranksInWords}: ${alert.message}`;

export function goButton(app, alert, summary, look = "plain") {
  const [text, selection] = placeOf(alert, summary);
  return h("button", { class: look, onclick: () => app.select(selection) }, `${text} at step ${whole(alert.step)}`);
}

/** A title and a sentence for a job that is not training, and has not closed either. */
export function standstillOf({ pause, state, wasTerminated }) {
  if (pause) return ["Paused", `In step ${whole(pause.step)}, ${pause.message}`];
  if (state !== "stopped") return null;
  return ["Stopped without closing", wasTerminated ? "SIGTERM ended the job." : "The job gives no sign of life. It was killed, or can no longer write."];
}

/** The first error, or else the first warning, or else the first. */
export function gravestOf(alerts) {
  return alerts.find((each) => each.severity === "error") ?? alerts.find((each) => each.severity === "warning") ?? alerts[0];
}

export function verdictCard(app, summary, hasEvidence) {
  const { verdict, effects, laterFindings, lastError, pause } = summary;
  const standstill = standstillOf(summary);
  const ending = [lastError && h("p", {}, lastError), standstill && (pause || !lastError) && h("p", {}, h("b", {}, `${standstill[0]}. `), standstill[1])].filter(Boolean);
  if (!verdict && lastError) {
    const before = summary.last < 0 ? "No step was finished." : `No alert in ${steps(summary.first, summary.last)}.`;
    return h("section", { class: "card verdict error" }, h("h2", {}, "Stopped by an exception"), h("p", {}, `${before} ${lastError}`));
  }
  const soFar = `No error and no warning in ${steps(summary.first, summary.last)}.`;
  if (!verdict && standstill && summary.last >= 0 && summary.hasRules) {
    const [title, text] = standstill;
    return h("section", { class: "card verdict note" }, h("h2", {}, title), h("p", {}, `${text} ${soFar}`));
  }
  if (!verdict) {
    const [title, text] =
      summary.last < 0
        ? ["No step yet", "Curves appear as soon as the first optimizer step ends."]
        : summary.hasRules
          ? ["Healthy", soFar]
          : ["Not checked", "This run has its alerts turned off."];
    return h("section", { class: `card verdict ${summary.hasRules ? "healthy" : "note"}` }, h("h2", {}, title), h("p", {}, text), ending);
  }
  const [count, noun] = effects.length ? [effects.length, "effect"] : [laterFindings, "later finding"];
  const later = count > 0 && `${counted(count, noun)} ${count === 1 ? "follows" : "follow"} from it. `;
  const gravest = gravestOf([verdict, ...effects]);
  return h(
    "section",
    { class: `card verdict ${gravest.severity}` },
    h("div", { class: "rule" }, badge(verdict), h("code", {}, verdict.rule), h("span", {}, `seen in ${steps(verdict.since, verdict.last_step)}`)),
    h("h2", {}, sentence(verdict)),
    gravest !== verdict && h("p", {}, h("b", {}, "It led to "), badge(gravest), " ", sentence(gravest)),
    h("p", {}, later, h("b", {}, "Try: "), verdict.advice),
    ending,
    hasEvidence && evidenceOf(verdict),
    goButton(app, verdict, summary, "primary"),
  );
}

export function evidenceOf(alert) {
  return alert.evidence.length > 0 && h("ul", { class: "evidence" }, alert.evidence.map((line) => h("li", {}, line)));
}
