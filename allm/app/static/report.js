// Export of the results as one self-contained HTML file, without scripts or external resources.

import { createElement, getElement } from "./dom.js";
import { escapeControlCharacters } from "./format.js";

const CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

// Returns the report for the displayed `analysis` as a Blob.
export function buildReport(analysis) {
  const head = createElement(
    "head",
    {},
    createElement("meta", { charset: "utf-8" }),
    createElement("meta", { "http-equiv": "Content-Security-Policy", content: CONTENT_SECURITY_POLICY }),
    createElement("meta", { name: "viewport", content: "width=device-width, initial-scale=1" }),
    createElement("title", {}, `allm report: ${escapeControlCharacters(analysis.file.name)}`),
    createElement("style", {}, serializeStyleSheets()),
  );
  const rawData = createElement(
    "details",
    {},
    createElement("summary", {}, "All results, as JSON"),
    createElement("pre", {}, serializeAnalysis(analysis)),
  );
  const body = createElement(
    "body",
    {},
    createElement("header", { class: "page-header" }, createElement("h1", {}, "allm report")),
    createElement("main", {}, cloneStaticResults(), rawData),
  );
  const root = createElement("html", { lang: "en" }, head, body);
  return new Blob(["<!doctype html>\n", root.outerHTML], { type: "text/html" });
}

// Returns a copy of the results in which every interactive element is removed or replaced with a static one.
function cloneStaticResults() {
  const results = getElement("results").cloneNode(true);
  for (const element of results.querySelectorAll(".interactive-only")) element.remove();
  for (const button of results.querySelectorAll("button")) {
    button.replaceWith(createElement("span", { class: button.className }, button.textContent));
  }
  for (const track of results.querySelectorAll(".track")) {
    const attributes = { class: "track", role: "img", "aria-label": "Timeline" };
    track.replaceWith(createElement("div", attributes, ...track.children));
  }
  return results;
}

function serializeAnalysis({ file, fileEvent, modelEvents, options, getChat }) {
  const reportData = {
    file: { name: file.name, bytes: fileEvent.bytes, sha256: fileEvent.sha256, seconds: fileEvent.seconds },
    judged_at: fileEvent.judged_at,
    options: { ...options, model: modelEvents.map(({ model }) => model.name) },
    models: modelEvents.map((event) => ({ ...event.model, result: event.result, turns: getChat(event)?.turns })),
  };
  return JSON.stringify(reportData, null, 1);
}

function serializeStyleSheets() {
  const rules = [...document.styleSheets].flatMap((styleSheet) => [...styleSheet.cssRules]);
  return rules.map((rule) => rule.cssText).join("\n");
}
