// Rendering of the `POST /review` events: the file summary, one card for each model, and the provenance footer.

import { createElement, getElement } from "./dom.js";
import { renderAttributions, renderEvidence, renderFakeRanges, renderRationale } from "./explanation.js";
import { capitalizeText, escapeControlCharacters, formatFileSize, formatSentence, formatTimestamp } from "./format.js";
import { renderCombFigure, renderProbabilityMeter } from "./plots.js";
import { showTimeline } from "./timeline.js";

const KIND_LABELS = { allm: "audio LLM", enf: "mains hum detector", ensemble: "ensemble" };

// Displays an analysis. `modelEvents` has the results of the selected models, and `missingModelNames` names the
// selected models without one. `getChat(modelEvent)` returns the model's chat, or null.
export function showResults({ file, fileEvent, modelEvents, missingModelNames, getChat }, allmVersion) {
  const durationText = fileEvent.seconds && formatTimestamp(fileEvent.seconds);
  const hasMultipleModels = modelEvents.length + missingModelNames.length > 1;
  const badges = [
    ...modelEvents.map((modelEvent) => renderVerdictBadge(modelEvent, hasMultipleModels)),
    ...missingModelNames.map((name) => createElement("span", { class: "badge" }, `${name}: not analyzed`)),
  ];
  const focusedElement = document.activeElement;
  const cards = modelEvents.map((event) => renderModelCard(event, getChat(event), modelEvents.length > 1));

  getElement("file-name").textContent = escapeControlCharacters(file.name);
  getElement("file-details").textContent = [durationText, formatFileSize(fileEvent.bytes)].filter(Boolean).join(" · ");
  getElement("verdict-badges").replaceChildren(...badges);
  getElement("warnings").replaceChildren(...listWarnings(modelEvents).map(renderWarning));
  showTimeline(fileEvent, modelEvents.flatMap(buildScoreRows));
  getElement("model-cards").replaceChildren(...cards);
  getElement("provenance").replaceChildren(...renderProvenance(fileEvent, modelEvents, allmVersion));
  focusedElement.focus({ preventScroll: true }); // Moving a chat box to its new card removes its focus.
}

// Returns the text that screen readers announce when an analysis is complete.
export function summarizeResults({ modelEvents }) {
  const summaries = modelEvents.map((modelEvent) => {
    const channelResult = getDecisiveChannelResult(modelEvent);
    return `${modelEvent.model.name}: ${channelResult.verdict_label ?? "error"}. ${describeConfidence(channelResult)}`;
  });
  return summaries.join(" ");
}

// Returns one result for each separately scored channel, or else one for the file, merged with its display data.
function getChannelResults({ result, display_data: displayData }) {
  const hasMultipleChannels = result.channels?.length > 1;
  const channelResults = hasMultipleChannels ? result.channels : [result];
  return channelResults.map((channelResult, index) => ({
    ...channelResult,
    ...displayData[index],
    channelLabel: hasMultipleChannels || !result.channels ? formatStreamLabel(channelResult) : null,
  }));
}

// Returns an empty string for the downmix of a file's only track.
function formatStreamLabel({ track, channel }) {
  return [track != null && `track ${track}`, channel != null && `channel ${channel}`].filter(Boolean).join(", ");
}

// Returns the result of the channel that determines the file's verdict.
function getDecisiveChannelResult(modelEvent) {
  const channelResults = getChannelResults(modelEvent);
  const decisiveLabel = formatStreamLabel(modelEvent.result);
  return channelResults.find(({ channelLabel }) => channelLabel === decisiveLabel) ?? channelResults[0];
}

function buildScoreRows(modelEvent) {
  return getChannelResults(modelEvent).map(({ channelLabel, segments, is_calibrated: isCalibrated }) => {
    const name = [modelEvent.model.name, channelLabel].filter(Boolean).join(", ");
    return { name, segments, isCalibrated };
  });
}

// Returns each warning once, after the names of its models unless every model reports it.
function listWarnings(modelEvents) {
  const warnings = new Set(modelEvents.flatMap(({ result }) => result.warnings));
  return [...warnings].map((warning) => {
    const names = modelEvents.filter(({ result }) => result.warnings.includes(warning)).map(({ model }) => model.name);
    return names.length < modelEvents.length ? `${names.join(", ")}: ${warning}` : warning;
  });
}

function describeConfidence({ error, reason, confidence }) {
  return formatSentence(error ?? reason ?? confidence);
}

function renderWarning(text) {
  return createElement("p", { class: "warning" }, text);
}

function renderVerdictBadge(modelEvent, includeModelName) {
  const prefix = includeModelName ? `${modelEvent.model.name}: ` : "";
  const verdictLabel = getDecisiveChannelResult(modelEvent).verdict_label ?? "no verdict";
  return createElement("span", { class: `badge ${modelEvent.result.verdict}` }, prefix, verdictLabel);
}

function renderProvenance(fileEvent, modelEvents, allmVersion) {
  const hasProbabilities = modelEvents.flatMap(getChannelResults).some((result) => result.is_calibrated);
  const timestamp = fileEvent.judged_at.replace("T", " at ").replace("+00:00", " UTC");
  const byteCount = fileEvent.bytes.toLocaleString("en");
  return [
    createElement("p", {}, hasProbabilities && `${fileEvent.assumption} `, "A verdict is evidence, not proof."),
    createElement("p", {}, `File: ${byteCount} bytes, SHA-256 `, createElement("code", {}, fileEvent.sha256)),
    createElement("p", {}, `Analyzed ${timestamp} by allm ${allmVersion}.`),
  ];
}

// The header shows every warning. With several cards, one may be far below it, so each also repeats its own.
function renderModelCard(modelEvent, chat, includeWarnings) {
  const { model, result, plots } = modelEvent;
  const channelResults = getChannelResults(modelEvent);
  const kindLabel = KIND_LABELS[model.kind] ?? `${model.kind} detector`;
  const subtitle = createElement("span", { class: "muted" }, `${kindLabel}, looks for ${model.finds}`);
  return createElement(
    "article",
    { class: `card model-card ${result.verdict ?? "error"}` },
    createElement("h3", {}, model.name, " ", subtitle),
    channelResults[0].channelLabel && renderOverallVerdict(modelEvent),
    channelResults.map((channelResult) => renderChannelResult(channelResult, includeWarnings)),
    plots.map(renderDetectorPlot),
    chat?.element,
    createElement("footer", { class: "muted" }, "Model SHA-256 ", createElement("code", {}, model.sha256)),
  );
}

function renderOverallVerdict(modelEvent) {
  const verdictLabel = capitalizeText(getDecisiveChannelResult(modelEvent).verdict_label ?? "error");
  const text = `${verdictLabel} overall: the file gets the verdict of its most suspicious track or channel.`;
  return createElement("p", {}, text);
}

function renderDetectorPlot(base64Png) {
  return createElement("img", {
    src: `data:image/png;base64,${base64Png}`,
    alt: "The detector's plot of its evidence",
  });
}

function renderChannelResult(channelResult, includeWarnings) {
  const { channelLabel, comb, evidence, p_fake: pFake, verdict } = channelResult;
  const verdictSection = createElement(
    "div",
    {},
    channelLabel && createElement("h4", {}, channelLabel),
    createElement("p", { class: "verdict" }, capitalizeText(channelResult.verdict_label ?? "no verdict")),
    createElement("p", { class: "confidence" }, describeConfidence(channelResult)),
    channelResult.is_calibrated && renderProbabilityMeter(pFake, channelResult.verdict_labels),
    includeWarnings && channelResult.warnings.map(renderWarning),
  );
  const textSections = [renderFakeRanges(channelResult), renderRationale(channelResult)].filter(Boolean);
  const plotSections = [
    renderAttributions(channelResult),
    renderEvidence(evidence ?? []),
    comb && renderCombFigure(comb),
  ].filter(Boolean);

  // Plots take the right column. If there are none, the text sections take it.
  const leftColumn = plotSections.length ? [verdictSection, ...textSections] : [verdictSection];
  const rightColumn = plotSections.length ? plotSections : textSections;
  return createElement(
    "div",
    { class: `channel-result ${verdict ?? "error"}` },
    createElement("div", {}, leftColumn),
    rightColumn.length > 0 && createElement("div", {}, rightColumn),
  );
}
