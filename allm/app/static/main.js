// Entry point. Switches between the page's states: token entry, upload, recording, progress and results.

import { AuthenticationError, fetchServerInfo, requestAnalysis, validateFileAccess } from "./api-client.js";
import { createChat } from "./chat.js";
import { createElement, downloadBlob, getElement } from "./dom.js";
import { guardDoubleClicks } from "./double-click.js";
import {
  describeQueuePosition,
  escapeControlCharacters,
  formatFileSize,
  formatSentence,
  formatTimestamp,
} from "./format.js";
import { startCapture } from "./recorder.js";
import { buildReport } from "./report.js";
import { showResults, summarizeResults } from "./results.js";

const LEVEL_METER_RANGE_DB = 60;
const UPLOAD_LABEL = "Uploading the file…";
const NO_MODEL_MESSAGE = "Select at least one model.";
const UNSUPPORTED_FORMAT_MESSAGE = "This browser cannot play this format. The verdict is not affected.";

const tokenForm = getElement("token-form");
const tokenInput = getElement("token-input");
const uploadPanel = getElement("upload-panel");
const fileInput = getElement("file-input");
const modelList = getElement("model-list");
const chooseButton = getElement("choose-button");
const recordButton = getElement("record-button");
const retryButton = getElement("retry-button");
const saveRecordingButton = getElement("save-recording-button");
const recordingPanel = getElement("recording-panel");
const stopButton = getElement("stop-button");
const progressPanel = getElement("progress-panel");
const progressLabel = getElement("progress-label");
const progressBar = getElement("progress-bar");
const errorMessage = getElement("error-message");
const cancelNotice = getElement("cancel-notice");
const liveRegion = getElement("live-region");
const resultsPanel = getElement("results");
const reportButton = getElement("report-button");
const player = getElement("player");
const playbackWarning = getElement("playback-warning");

let serverInfo = null; // The body of `GET /models`, or null until authenticated.
let currentFile = null; // The most recent file or recording.
let chats = new Map(); // The chats about currentFile, by model and channel option.
// An analysis is { options, fileEvent, modelEvents, isComplete, abortController }. The displayed one remains until the
// running one has a result, so a failed or canceled request loses nothing.
let displayedAnalysis = null;
let runningAnalysis = null;
let stopCapture = null; // Set only while recording.

// Shows `text`, or hides the message if `text` is null.
function setErrorMessage(text) {
  errorMessage.textContent = text ?? "";
  errorMessage.hidden = !text;
}

function handleError(error) {
  if (!(error instanceof AuthenticationError)) {
    setErrorMessage(error.message);
    return;
  }
  setErrorMessage(tokenForm.hidden ? null : "That token is not valid for this server.");
  serverInfo = null;
  uploadPanel.hidden = true;
  tokenForm.hidden = false;
  tokenInput.select();
}

async function connectToServer(token) {
  serverInfo = await fetchServerInfo(token);
  setErrorMessage(null);
  tokenInput.value = "";
  tokenForm.hidden = true;
  uploadPanel.hidden = false;
  const maxSize = formatFileSize(serverInfo.max_upload_bytes);
  getElement("upload-limits").textContent = `${maxSize} and ${serverInfo.max_hours} h`;
  const listLabel = createElement("span", { class: "muted" }, "Models");
  modelList.replaceChildren(listLabel, ...serverInfo.models.map(renderModelCheckbox));
  modelList.hidden = serverInfo.models.length < 2;
  renderAnalysis();
  if (token) chooseButton.focus();
}

function renderModelCheckbox({ name }) {
  const checkbox = createElement("input", { type: "checkbox", checked: "", value: name });
  return createElement("label", {}, checkbox, name);
}

// The progress bar is indeterminate unless 0 < fraction < 1.
function showProgress(text, fraction) {
  if (progressLabel.textContent !== text) {
    progressLabel.textContent = text;
    liveRegion.textContent = text;
  }
  if (fraction > 0 && fraction < 1) progressBar.value = fraction;
  else progressBar.removeAttribute("value");
}

function handleAnalysisEvent(analysis, event) {
  if (event.event === "upload") showProgress(UPLOAD_LABEL, event.fraction);
  else if (event.event === "file") analysis.fileEvent = event;
  else if (event.event === "model") handleModelEvent(analysis, event);
  else handleProgressEvent(event);
}

function handleProgressEvent({ queue_position: queuePosition, model, fraction }) {
  if (queuePosition) showProgress(describeQueuePosition(queuePosition));
  else if (model) showProgress(`Analyzing with ${model}…`, fraction);
  else showProgress("Reading the file…", fraction);
}

function handleModelEvent(analysis, modelEvent) {
  analysis.modelEvents.push(modelEvent);
  if (analysis.modelEvents.every(({ result }) => result.error)) return;
  if (!displayedAnalysis) {
    playbackWarning.hidden = true;
    player.hidden = false;
    player.src = URL.createObjectURL(currentFile);
  }
  displayedAnalysis = analysis;
  renderAnalysis();
}

function getChat({ model, result }) {
  if (!model.chat || result.error) return null;
  const options = { model: model.name, per_channel: displayedAnalysis.options.per_channel };
  const key = JSON.stringify(options);
  if (!chats.has(key)) chats.set(key, createChat(currentFile, options, result.warnings));
  return chats.get(key);
}

// Returns the part of the displayed analysis that belongs to the selected models. The page and the report show this.
function getVisibleAnalysis() {
  const selectedNames = readAnalysisOptions().model;
  const modelEvents = displayedAnalysis.modelEvents.filter(({ model }) => selectedNames.includes(model.name));
  const missingModelNames = selectedNames.filter((name) => !modelEvents.some(({ model }) => model.name === name));
  return { ...displayedAnalysis, file: currentFile, modelEvents, missingModelNames, getChat };
}

function renderAnalysis() {
  resultsPanel.hidden = !displayedAnalysis;
  if (displayedAnalysis) showResults(getVisibleAnalysis(), displayedAnalysis.modelEvents[0].model.allm);
  updateReportButton();
}

function updateReportButton() {
  const hasFinalResults = !runningAnalysis && displayedAnalysis?.isComplete;
  reportButton.disabled = !(hasFinalResults && getVisibleAnalysis().modelEvents.length);
}

// Removes the previous file's results, so that they are never shown beside the next file's name or error.
function selectFile(file, isRecording = false) {
  runningAnalysis?.abortController.abort();
  for (const chat of chats.values()) chat.cancel();
  chats = new Map();
  currentFile = file;
  displayedAnalysis = null;
  renderAnalysis();
  URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  player.load();
  saveRecordingButton.hidden = !isRecording;
  uploadPanel.classList.add("compact");
  analyzeCurrentFile();
}

function readAnalysisOptions() {
  const selectedCheckboxes = [...modelList.querySelectorAll(":checked")];
  return {
    model: selectedCheckboxes.map((checkbox) => checkbox.value),
    explain: getElement("explain-checkbox").checked,
    per_channel: getElement("per-channel-checkbox").checked,
  };
}

function validateAnalysis(file, options) {
  if (!options.model.length) throw new Error(NO_MODEL_MESSAGE);
  if (file.size > serverInfo.max_upload_bytes) {
    const fileName = escapeControlCharacters(file.name);
    const maxSize = formatFileSize(serverInfo.max_upload_bytes);
    throw new Error(`${fileName} is too large: it is ${formatFileSize(file.size)}, and the limit is ${maxSize}.`);
  }
}

async function analyzeCurrentFile() {
  const options = readAnalysisOptions();
  const abortController = new AbortController();
  const analysis = { options, fileEvent: null, modelEvents: [], isComplete: false, abortController };
  runningAnalysis?.abortController.abort();
  runningAnalysis = analysis;
  setErrorMessage(null);
  cancelNotice.hidden = true;
  retryButton.hidden = true;
  updateReportButton();
  try {
    validateAnalysis(currentFile, options);
    progressLabel.textContent = "";
    showProgress(UPLOAD_LABEL);
    progressPanel.hidden = false;
    progressLabel.focus();
    const onEvent = (event) => handleAnalysisEvent(analysis, event);
    analysis.isComplete = await requestAnalysis(currentFile, options, abortController.signal, onEvent);
    if (analysis.isComplete) finishAnalysis(analysis);
  } catch (error) {
    // A newer analysis may have replaced this one while the request was pending.
    if (runningAnalysis === analysis) handleError(error);
  } finally {
    if (runningAnalysis === analysis) {
      runningAnalysis = null;
      progressPanel.hidden = true;
      if (displayedAnalysis !== analysis || !analysis.isComplete) retryButton.hidden = false;
      updateReportButton();
    }
  }
}

function finishAnalysis(analysis) {
  if (displayedAnalysis !== analysis) {
    // Every model returned an error.
    const reason = formatSentence(analysis.modelEvents[0].result.error);
    throw new Error(`${escapeControlCharacters(currentFile.name)} cannot be analyzed. ${reason}`);
  }
  liveRegion.textContent = summarizeResults(getVisibleAnalysis());
  if (document.activeElement === progressLabel) getElement("file-name").focus({ preventScroll: true });
}

function cancelAnalysis() {
  runningAnalysis.abortController.abort();
  let outcome = `${escapeControlCharacters(currentFile.name)} was not analyzed.`;
  if (displayedAnalysis === runningAnalysis) outcome = "The results below are incomplete.";
  else if (displayedAnalysis) outcome = "The results below are from the previous analysis.";
  cancelNotice.textContent = `Canceled. ${outcome}`;
  cancelNotice.hidden = false;
  liveRegion.textContent = cancelNotice.textContent;
  chooseButton.focus();
}

function handleOptionChange() {
  retryButton.hidden = !currentFile;
  if (!readAnalysisOptions().model.length) setErrorMessage(NO_MODEL_MESSAGE);
  else if (errorMessage.textContent === NO_MODEL_MESSAGE) setErrorMessage(null);
  renderAnalysis();
}

async function handlePlaybackError() {
  player.hidden = true;
  playbackWarning.textContent = UNSUPPORTED_FORMAT_MESSAGE;
  playbackWarning.hidden = false;
  try {
    await validateFileAccess(currentFile);
  } catch (error) {
    playbackWarning.textContent = error.message;
  }
}

function showRecordingProgress(elapsedSeconds, peakAmplitude) {
  const peakDb = 20 * Math.log10(peakAmplitude);
  getElement("elapsed-time").textContent = formatTimestamp(elapsedSeconds);
  getElement("input-level").value = Math.max(0, 1 + peakDb / LEVEL_METER_RANGE_DB);
}

async function startRecording() {
  setErrorMessage(null);
  player.pause();
  recordButton.disabled = true;
  try {
    stopCapture = await startCapture(serverInfo.max_upload_bytes, showRecordingProgress, () => stopButton.click());
  } finally {
    recordButton.disabled = false;
  }
  showRecordingProgress(0, 0);
  uploadPanel.hidden = true;
  recordingPanel.hidden = false;
  stopButton.focus();
}

// Returns the recorded WAV file.
function stopRecording() {
  const file = stopCapture();
  stopCapture = null;
  recordingPanel.hidden = true;
  uploadPanel.hidden = false;
  recordButton.focus();
  return file;
}

function handleDropEvent(event) {
  document.body.classList.remove("dragging");
  const { files, items } = event.dataTransfer;
  if (!files.length) return;
  event.preventDefault();
  if (!serverInfo || stopCapture) return;
  if (files.length > 1 || items[0].webkitGetAsEntry()?.isDirectory) {
    setErrorMessage("Drop one file at a time. To analyze many files, run allm detect on their directory.");
  } else {
    selectFile(files[0]);
  }
}

tokenForm.onsubmit = (event) => {
  event.preventDefault();
  connectToServer(tokenInput.value.trim()).catch(handleError);
};
chooseButton.onclick = () => fileInput.click();
fileInput.onchange = () => {
  if (fileInput.files.length) selectFile(fileInput.files[0]);
  fileInput.value = ""; // Otherwise selecting the same file again would not fire a change event.
};
getElement("analysis-options").onchange = handleOptionChange;
retryButton.onclick = analyzeCurrentFile;
getElement("cancel-button").onclick = cancelAnalysis;
recordButton.onclick = () => startRecording().catch(handleError);
stopButton.onclick = () => selectFile(stopRecording(), true);
getElement("discard-button").onclick = stopRecording;
saveRecordingButton.onclick = () => downloadBlob(currentFile, currentFile.name);
reportButton.onclick = () => downloadBlob(buildReport(getVisibleAnalysis()), `${currentFile.name}.report.html`);
player.onerror = handlePlaybackError;
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = (event) => {
  if (!event.relatedTarget) document.body.classList.remove("dragging");
};
document.ondrop = handleDropEvent;

guardDoubleClicks();
connectToServer().catch(handleError);
