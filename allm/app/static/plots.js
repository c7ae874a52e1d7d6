// SVG plots. They scale with their container, so they need no script in the downloaded report.

import { createElement, createSvgElement } from "./dom.js";
import { formatNumber, formatTimeRange } from "./format.js";

export const VIEW_BOX_WIDTH = 1000;
const VIEW_BOX_HEIGHT = 100;
const MAX_TICK_INTERVALS = 6.5;
const FREQUENCY_TICK_STEPS_HZ = [50, 100, 200, 500, 1000, 2000];

// Returns an SVG element whose view box is scaled to fill its container on both axes.
export function createResponsiveSvg(className, ...children) {
  const viewBox = `0 0 ${VIEW_BOX_WIDTH} ${VIEW_BOX_HEIGHT}`;
  const attributes = { class: className, viewBox, preserveAspectRatio: "none", "aria-hidden": true };
  return createSvgElement("svg", attributes, ...children);
}

// Returns a function that maps [minValue, maxValue] linearly to [0, outputLength], rounded to 2 decimals.
export function createLinearScale(minValue, maxValue, outputLength) {
  const domainLength = maxValue - minValue || 1;
  return (value) => {
    const position = (outputLength * (value - minValue)) / domainLength;
    return Number(position.toFixed(2));
  };
}

// Uses the smallest of the ascending `tickSteps` that gives at most MAX_TICK_INTERVALS intervals.
export function renderAxis(minValue, maxValue, tickSteps, formatLabel) {
  const tickStep = tickSteps.find((step) => (maxValue - minValue) / step <= MAX_TICK_INTERVALS) ?? tickSteps.at(-1);
  const toPercent = createLinearScale(minValue, maxValue, 100);
  const tickElements = [];
  for (let value = Math.ceil(minValue / tickStep) * tickStep; value <= maxValue; value += tickStep) {
    const percent = toPercent(value);
    const x = `${percent}%`;
    tickElements.push(
      createSvgElement("line", { x1: x, x2: x, y2: 4 }),
      createSvgElement("text", { x, y: 16, "text-anchor": selectTextAnchor(percent) }, formatLabel(value)),
    );
  }
  return createSvgElement("svg", { class: "axis", "aria-hidden": true }, tickElements);
}

export function renderProbabilityMeter(pFake, verdictLabels) {
  const barAttributes = { y: 5, width: "49.7%", height: 8, rx: 4 };
  return createSvgElement(
    "svg",
    { class: "probability-meter", "aria-hidden": true },
    createSvgElement("rect", { class: "real", x: 0, ...barAttributes }),
    createSvgElement("rect", { class: "fake", x: "50.3%", ...barAttributes }),
    createSvgElement("text", { x: 0, y: 32, "text-anchor": "start" }, verdictLabels.real),
    createSvgElement("text", { x: "50%", y: 32, "text-anchor": "middle" }, "equally likely"),
    createSvgElement("text", { x: "100%", y: 32, "text-anchor": "end" }, verdictLabels.fake),
    createSvgElement("circle", { class: "marker", cx: `${1.5 + 97 * pFake}%`, cy: 9, r: 9 }),
  );
}

// Plots an evidence item's `value` against the 5th (`low`), 50th (`typical`) and 95th (`high`) percentiles.
export function renderRangePlot({ value, low, typical, high }) {
  const minValue = Math.min(low, value);
  const maxValue = Math.max(high, value);
  const margin = 0.12 * (maxValue - minValue) || 1;
  const toPercent = createLinearScale(minValue - margin, maxValue + margin, 100);
  const rangeBounds = { x: `${toPercent(low)}%`, width: `${toPercent(high) - toPercent(low)}%` };
  let medianLine = null;
  if (typical != null) {
    const x = `${toPercent(typical)}%`;
    medianLine = createSvgElement("line", { class: "median", x1: x, x2: x, y1: 3, y2: 15 });
  }
  return createSvgElement(
    "svg",
    { class: "range-plot", "aria-hidden": true },
    createSvgElement("line", { class: "baseline", x2: "100%", y1: 9, y2: 9 }),
    createSvgElement("rect", { class: "reference-range", ...rangeBounds, y: 3, height: 12, rx: 3 }),
    medianLine,
    createSvgElement("circle", { class: "marker", cx: `${toPercent(value)}%`, cy: 9, r: 7 }),
  );
}

// Draws `effect` from the center: to the right if it is negative, as "fake" is on the probability meter.
export function renderEffectBar(effect, maxMagnitude) {
  const widthPercent = createLinearScale(0, maxMagnitude, 50)(Math.abs(effect));
  const x = effect < 0 ? 50 : 50 - widthPercent;
  return createSvgElement(
    "svg",
    { class: "effect-bar", "aria-hidden": true },
    createSvgElement("rect", { class: "background", y: 1, width: "100%", height: 6, rx: 2 }),
    createSvgElement("rect", { class: "effect", x: `${x}%`, y: 1, width: `${widthPercent}%`, height: 6, rx: 2 }),
    createSvgElement("line", { x1: "50%", x2: "50%", y2: 8 }),
  );
}

export function renderCombFigure(comb) {
  const caption =
    `Steady tones every ${formatNumber(comb.spacing_hz)} Hz (in color) at ${formatTimeRange(comb)}. The top plot ` +
    "shows all frequencies, and the bottom plot enlarges the shaded part. Together the tones are " +
    `${formatNumber(comb.strength, 3)} standard deviations above the background. Speech generators can produce ` +
    "such tones, and so can mains hum and some codecs.";
  return createElement(
    "figure",
    {},
    createElement("h4", {}, "Evenly spaced tones"),
    renderSpectrum(comb.full_spectrum, comb.peaks, comb.zoomed_spectrum),
    renderSpectrum(comb.zoomed_spectrum, comb.peaks),
    createElement("figcaption", { class: "muted" }, caption),
  );
}

// Returns the plot and its axis. `combPeaks` holds [frequencyHz, level] pairs, and `highlightedBand` is optional.
function renderSpectrum({ low_hz: lowHz, high_hz: highHz, levels }, combPeaks, highlightedBand) {
  const toX = createLinearScale(lowHz, highHz, VIEW_BOX_WIDTH);
  const toHeight = createLinearScale(0, 1.05 * Math.max(...levels), VIEW_BOX_HEIGHT);
  const toY = (level) => (VIEW_BOX_HEIGHT - toHeight(Math.max(0, level))).toFixed(1);

  const linePoints = levels.map((level, index) => {
    const x = (VIEW_BOX_WIDTH * (index + 0.5)) / levels.length;
    return `${x.toFixed(1)} ${toY(level)}`;
  });
  const visiblePeaks = combPeaks.filter(([frequencyHz]) => frequencyHz >= lowHz && frequencyHz <= highHz);
  const peakPaths = visiblePeaks.map(([frequencyHz, level]) => `M${toX(frequencyHz)} ${VIEW_BOX_HEIGHT}V${toY(level)}`);

  let highlight = null;
  if (highlightedBand) {
    const x = toX(highlightedBand.low_hz);
    const width = toX(highlightedBand.high_hz) - x;
    highlight = createSvgElement("rect", { class: "zoom-highlight", x, width, height: VIEW_BOX_HEIGHT });
  }
  const plot = createResponsiveSvg(
    "spectrum",
    highlight,
    createSvgElement("path", { class: "spectrum-line", d: `M${linePoints.join("L")}` }),
    createSvgElement("path", { class: "comb-peaks", d: peakPaths.join("") }),
  );
  const axis = renderAxis(
    lowHz,
    highHz,
    FREQUENCY_TICK_STEPS_HZ,
    (frequencyHz) => `${formatNumber(frequencyHz / 1000)} kHz`,
  );
  return [plot, axis];
}

// Labels near either end of an axis are aligned inward so that they do not overflow the plot.
function selectTextAnchor(percent) {
  if (percent < 4) return "start";
  if (percent > 96) return "end";
  return "middle";
}
