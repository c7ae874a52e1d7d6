// The timeline: the waveform, and one row of segment scores for each model and channel.
// A long recording also has a zoom view that follows the playhead.

import { createElement, createSvgElement, getElement } from "./dom.js";
import { formatFakeProbability, formatTimeRange, formatTimestamp } from "./format.js";
import { createLinearScale, createResponsiveSvg, renderAxis, VIEW_BOX_WIDTH } from "./plots.js";

const ZOOM_SECONDS = 60;
const ZOOM_THRESHOLD_SECONDS = 150;
const TICK_STEPS_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600];
const WAVEFORM_BAR_COUNT = 320;
const SEEK_TOLERANCE_SECONDS = 0.05; // Browsers round the position of a seek.
const KEYBOARD_STEP_COUNT = 60; // Arrow key presses needed to cross a track.

const player = getElement("player");
const timeline = getElement("timeline");
const zoomView = getElement("zoom-view");
const hoverReadout = getElement("hover-readout");

let durationSeconds = 0;
let waveformPeaks = [];
let waveformSeconds = 0; // The main track, which can be shorter than another.
let scoreRows = []; // Each row is { name, segments, isCalibrated }.
let playheadSeconds = 0; // Separate from player.currentTime, which stays 0 if the browser cannot decode the file.
let zoomRange = null; // { start, end } in seconds, or null if there is no zoom view.
let playbackRange = null; // { start, end } in seconds, or null if playback continues to the end of the file.

export function showTimeline(fileEvent, rows) {
  scoreRows = rows;
  waveformPeaks = fileEvent.peaks;
  const rowEndTimes = rows.map((row) => row.segments.at(-1)?.end ?? 0);
  durationSeconds = Math.max(fileEvent.seconds ?? 0, ...rowEndTimes);
  waveformSeconds = fileEvent.seconds ?? durationSeconds;
  zoomRange = null;
  zoomView.replaceChildren();
  timeline.replaceChildren(createTrack("Timeline", getFullRange));
  movePlayhead(player.currentTime);
}

// Plays from `range.start`, and pauses at `range.end`.
export function playRange(range) {
  seekPlayback(range.start);
  playbackRange = range;
  startPlayback();
}

function seekPlayback(seconds) {
  playbackRange = null;
  movePlayhead(clampValue(seconds, 0, durationSeconds));
  if (!player.error) player.currentTime = playheadSeconds;
}

function startPlayback() {
  player.play().catch(() => {}); // The playback warning already reports an unsupported format.
}

function getFullRange() {
  return { start: 0, end: durationSeconds };
}

function clampValue(value, minValue, maxValue) {
  return Math.min(maxValue, Math.max(minValue, value));
}

function movePlayhead(seconds) {
  playheadSeconds = seconds;
  const isInZoomRange = zoomRange && seconds >= zoomRange.start && seconds <= zoomRange.end;
  if (durationSeconds > ZOOM_THRESHOLD_SECONDS && !isInZoomRange) moveZoomView();
  updateTrackPlayhead(timeline.querySelector(".track"), getFullRange());
  if (zoomRange) updateTrackPlayhead(zoomView.querySelector(".track"), zoomRange);
}

function moveZoomView() {
  const start = clampValue(playheadSeconds - ZOOM_SECONDS / 4, 0, durationSeconds - ZOOM_SECONDS);
  zoomRange = { start, end: start + ZOOM_SECONDS };
  const zoomTrack = zoomView.querySelector(".track");
  if (zoomTrack) {
    zoomTrack.replaceChildren(...renderTrackContents(zoomRange)); // Reusing the element preserves keyboard focus.
  } else {
    zoomView.append(
      createElement("h4"),
      createTrack("Close-up", () => zoomRange),
    );
  }
  zoomView.querySelector("h4").textContent = `Close-up of ${formatTimeRange(zoomRange)}`;

  const zoomRegion = timeline.querySelector(".zoom-region");
  zoomRegion.hidden = false;
  zoomRegion.style.left = `${(100 * start) / durationSeconds}%`;
  zoomRegion.style.width = `${(100 * ZOOM_SECONDS) / durationSeconds}%`;
}

function updateTrackPlayhead(track, { start, end }) {
  if (!track) return;
  const toPercent = createLinearScale(start, end, 100);
  track.querySelector(".playhead").style.left = `${Math.min(100, toPercent(playheadSeconds))}%`;
  track.setAttribute("aria-valuenow", playheadSeconds.toFixed(1));
  track.setAttribute("aria-valuetext", describePosition(playheadSeconds));
}

function findSegment(segments, seconds) {
  return segments.findLast(({ start, end }) => start <= seconds && seconds <= end);
}

function describePosition(seconds) {
  const descriptions = scoreRows.map(({ name, segments, isCalibrated }) => {
    const segment = findSegment(segments, seconds);
    const description = segment ? formatFakeProbability(segment.p_fake, isCalibrated) : "not analyzed";
    return scoreRows.length > 1 ? `${name}: ${description}` : description;
  });
  return [formatTimestamp(seconds), ...descriptions].join(" · ");
}

// Returns a slider that displays the time range returned by `getTimeRange`.
function createTrack(label, getTimeRange) {
  const attributes = {
    class: "track",
    role: "slider",
    tabindex: 0,
    "aria-label": label,
    "aria-valuemin": 0,
    "aria-valuemax": durationSeconds,
  };
  const track = createElement("div", attributes, renderTrackContents(getTimeRange()));

  function getPointerSeconds(event) {
    const bounds = track.getBoundingClientRect();
    const fraction = clampValue((event.clientX - bounds.left) / bounds.width, 0, 1);
    const { start, end } = getTimeRange();
    return start + (end - start) * fraction;
  }

  // A click on a bar plays its segment. Elsewhere, it plays from the pointer onward.
  track.onclick = (event) => {
    const seconds = getPointerSeconds(event);
    const rowIndex = [...track.querySelectorAll(".score-row")].indexOf(event.target.closest(".score-row"));
    const segment = findSegment(scoreRows[rowIndex]?.segments ?? [], seconds);
    playRange(segment ?? { start: seconds, end: Infinity });
  };
  track.onpointermove = (event) => {
    const seconds = getPointerSeconds(event);
    hoverReadout.textContent = describePosition(seconds);
    if (event.buttons === 1) seekPlayback(seconds);
  };
  track.onpointerleave = () => {
    hoverReadout.textContent = "";
  };
  track.onkeydown = (event) => handleTrackKeyDown(event, getTimeRange());
  return track;
}

function handleTrackKeyDown(event, { start, end }) {
  if (event.altKey || event.metaKey) return;
  const stepSeconds = Math.max(1, Math.round((end - start) / KEYBOARD_STEP_COUNT));
  const offsetsByKey = {
    ArrowLeft: -stepSeconds,
    ArrowDown: -stepSeconds,
    ArrowRight: stepSeconds,
    ArrowUp: stepSeconds,
    PageDown: -10 * stepSeconds,
    PageUp: 10 * stepSeconds,
    Home: -durationSeconds,
    End: durationSeconds,
  };
  if (Object.hasOwn(offsetsByKey, event.key)) {
    event.preventDefault();
    seekPlayback(playheadSeconds + offsetsByKey[event.key]);
  } else if (event.key === " ") {
    event.preventDefault();
    if (player.paused) startPlayback();
    else player.pause();
  }
}

function renderTrackContents(timeRange) {
  return [
    renderWaveform(timeRange),
    ...scoreRows.map((row) => renderScoreRow(row, timeRange)),
    renderAxis(timeRange.start, timeRange.end, TICK_STEPS_SECONDS, formatTimestamp),
    createElement("div", { class: "zoom-region interactive-only", hidden: "" }),
    createElement("div", { class: "playhead interactive-only" }),
  ];
}

function renderWaveform({ start, end }) {
  const peakOffset = (waveformPeaks.length * start) / waveformSeconds;
  const peakCount = (waveformPeaks.length * (end - start)) / waveformSeconds;
  const getPeakIndex = (barIndex) => Math.floor(peakOffset + (peakCount * barIndex) / WAVEFORM_BAR_COUNT);
  let pathData = "";
  for (let barIndex = 0; barIndex < WAVEFORM_BAR_COUNT; barIndex++) {
    const startIndex = getPeakIndex(barIndex);
    const endIndex = Math.max(startIndex + 1, getPeakIndex(barIndex + 1));
    const height = Math.max(2, ...waveformPeaks.slice(startIndex, endIndex));
    const x = (VIEW_BOX_WIDTH * barIndex) / WAVEFORM_BAR_COUNT;
    pathData += `M${x} ${50 - height / 2}h2.3v${height}h-2.3z`;
  }
  return createResponsiveSvg("waveform", createSvgElement("path", { d: pathData }));
}

// Draws one bar for each segment: upward from the midline if p_fake > 0.5, and downward otherwise.
function renderScoreRow({ name, segments }, { start, end }) {
  const toX = createLinearScale(start, end, VIEW_BOX_WIDTH);
  const visibleSegments = segments.filter((segment) => segment.end > start && segment.start < end);
  const pathData = { real: "", fake: "" };
  for (const segment of visibleSegments) {
    const left = toX(segment.start);
    const right = toX(segment.end);
    const padding = right - left > 12 ? 1.5 : 0;
    const height = Math.max(2, 92 * Math.abs(segment.p_fake - 0.5));
    const isFake = segment.p_fake > 0.5;
    const y = isFake ? 50 - height : 50 + height;
    pathData[isFake ? "fake" : "real"] += `M${left + padding} 50V${y.toFixed(1)}H${right - padding}V50z`;
  }
  const plot = createResponsiveSvg(
    "score-bars",
    createSvgElement("path", { class: "midline", d: `M0 50H${VIEW_BOX_WIDTH}` }),
    createSvgElement("path", { class: "real", d: pathData.real }),
    createSvgElement("path", { class: "fake", d: pathData.fake }),
  );
  const label = scoreRows.length > 1 && createElement("span", {}, name);
  return createElement("div", { class: "score-row" }, label, plot);
}

function pauseAtRangeEnd() {
  if (!playbackRange || player.seeking || player.currentTime < playbackRange.end) return;
  playbackRange = null;
  player.pause();
}

function animatePlayhead() {
  pauseAtRangeEnd();
  movePlayhead(player.currentTime);
  if (!player.paused) requestAnimationFrame(animatePlayhead);
}

function handleSeekingEvent() {
  const seconds = player.currentTime;
  const isInRange = seconds >= playbackRange?.start - SEEK_TOLERANCE_SECONDS && seconds < playbackRange?.end;
  if (!isInRange) playbackRange = null;
  movePlayhead(seconds);
}

player.addEventListener("play", animatePlayhead);
player.addEventListener("timeupdate", pauseAtRangeEnd); // Animation frames are suspended in a background tab.
player.addEventListener("seeking", handleSeekingEvent);
player.addEventListener("emptied", () => {
  playbackRange = null;
});
