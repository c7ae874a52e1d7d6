// Rendering of a result's explanation: the rationale, the attributions, the evidence and the likely fake ranges.

import { createElement, getElement } from "./dom.js";
import { capitalizeText, formatFakeProbability, formatNumber, formatTimeRange, removeAnswerTags } from "./format.js";
import { renderEffectBar, renderRangePlot } from "./plots.js";
import { playRange } from "./timeline.js";

const MAX_RANGE_BUTTONS = 6;
const RATIONALE_SOURCE_NOTES = {
  llm: "Written by the model, and checked against the measurements.",
  template: "A standard summary of what the detector found.",
};
const RANGE_PLOT_LEGEND = "Dot: this recording. Band: the range of real speech. Line: its typical value.";
const ATTRIBUTION_LEGEND = "How far each aspect moved the score of the decisive part: left is real, right is fake.";

export function renderRationale({ rationale, rationale_source: source }) {
  if (!rationale) return null;
  return createElement(
    "div",
    {},
    createElement("h4", {}, "Why"),
    createElement("p", { class: "rationale" }, removeAnswerTags(rationale)),
    createElement("p", { class: "muted" }, RATIONALE_SOURCE_NOTES[source]),
  );
}

export function renderFakeRanges({ fake_ranges: ranges, is_calibrated: isCalibrated }) {
  if (!ranges?.length) return null;
  const buttons = ranges.slice(0, MAX_RANGE_BUTTONS).map((range) => createPlayButton(range, isCalibrated));
  const omittedCount = ranges.length - buttons.length;
  const omittedNote = omittedCount > 0 && createElement("span", { class: "muted" }, `and ${omittedCount} more`);
  return createElement(
    "div",
    {},
    createElement("h4", {}, "Where to listen"),
    createElement("p", { class: "row" }, buttons, omittedNote),
  );
}

// Lists the feature groups by descending magnitude of their effect on the score.
export function renderAttributions({ attributions }) {
  if (!attributions?.length) return null;
  const sortedItems = attributions.toSorted((left, right) => Math.abs(right.effect) - Math.abs(left.effect));
  const maxMagnitude = Math.abs(sortedItems[0].effect);
  const listItems = sortedItems.map(({ description, effect }) => {
    const label = createElement("span", {}, capitalizeText(description));
    return createElement(
      "li",
      { class: getSupportedVerdict(effect) },
      createElement("p", {}, label, renderEffect(effect) ?? createElement("span", { class: "muted" }, "no effect")),
      renderEffectBar(effect, maxMagnitude),
    );
  });
  return createElement(
    "div",
    {},
    createElement("h4", {}, "What moved the score"),
    createElement("ul", { class: "evidence attributions" }, listItems),
    createElement("p", { class: "muted" }, ATTRIBUTION_LEGEND),
  );
}

export function renderEvidence(items) {
  if (!items.length) return null;
  const firstTimeRange = formatTimeRange(items[0]);
  const isSingleWindow = items.every((item) => formatTimeRange(item) === firstTimeRange);
  const listItems = items.map((item) => renderEvidenceItem(item, !isSingleWindow));
  return createElement(
    "div",
    {},
    createElement("h4", {}, isSingleWindow ? `Evidence, measured at ${firstTimeRange}` : "Evidence"),
    createElement("ul", { class: "evidence" }, listItems),
    items.some(hasReferenceRange) && createElement("p", { class: "muted" }, RANGE_PLOT_LEGEND),
  );
}

function createPlayButton(range, isCalibrated) {
  const prefix = isCalibrated ? "peak " : "";
  const label = `${formatTimeRange(range)} · ${prefix}${formatFakeProbability(range.p_fake, isCalibrated)}`;
  const button = createElement("button", { class: "chip" }, label);
  button.onclick = () => {
    playRange(range);
    getElement("timeline").scrollIntoView({ block: "nearest" });
  };
  return button;
}

function hasReferenceRange(item) {
  return item.low != null && item.high != null;
}

// Higher scores mean real, so a negative effect supports "fake". Returns "" if it is absent or is displayed as 0.00.
function getSupportedVerdict(effect) {
  if (effect <= -0.005) return "fake";
  if (effect >= 0.005) return "real";
  return "";
}

function renderEffect(effect) {
  const supportedVerdict = getSupportedVerdict(effect);
  if (!supportedVerdict) return null;
  return createElement("span", { class: "attribution" }, `${Math.abs(effect).toFixed(2)} towards ${supportedVerdict}`);
}

function renderEvidenceItem(item, includeTimeRange) {
  const name = capitalizeText(item.name ?? item.feature.replaceAll("_", " "));
  const valueText = [formatNumber(item.value), item.unit].filter(Boolean).join(" ");
  const label = createElement("span", {}, name, ": ", createElement("strong", {}, valueText));
  const details = createElement("span", { class: "muted" }, formatEvidenceDetails(item, includeTimeRange));
  return createElement(
    "li",
    { class: getSupportedVerdict(item.effect) },
    createElement("p", {}, label),
    hasReferenceRange(item) && renderRangePlot(item),
    createElement("p", {}, details, renderEffect(item.effect)),
  );
}

function formatEvidenceDetails(item, includeTimeRange) {
  const details = [];
  if (hasReferenceRange(item)) {
    const medianText = item.typical == null ? "" : `, typically ${formatNumber(item.typical)}`;
    details.push(`real speech: ${formatNumber(item.low)} to ${formatNumber(item.high)}${medianText}`);
  }
  if (includeTimeRange) details.push(`at ${formatTimeRange(item)}`);
  if (item.member) details.push(`member ${item.member}`);
  return details.join(" · ");
}
