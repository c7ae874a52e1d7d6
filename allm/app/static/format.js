// Formatting of times, numbers and text for display.

const SIZE_UNITS = [
  { unit: "GB", unitBytes: 1e9 },
  { unit: "MB", unitBytes: 1e6 },
  { unit: "kB", unitBytes: 1e3 },
];
const ANSWER_TAG_PATTERN = /\s*<answer>\w+<\/answer>/g;

// Returns M:SS, or H:MM:SS from one hour.
export function formatTimestamp(seconds) {
  const totalSeconds = Math.round(seconds);
  const hours = Math.floor(totalSeconds / 3600);
  const minutes = Math.floor(totalSeconds / 60) % 60;
  const secondsText = padTwoDigits(totalSeconds % 60);
  return hours ? `${hours}:${padTwoDigits(minutes)}:${secondsText}` : `${minutes}:${secondsText}`;
}

export function formatTimeRange({ start, end }) {
  return `${formatTimestamp(start)}–${formatTimestamp(end)}`;
}

function formatPercent(probability) {
  if (probability > 0.99) return "over 99%";
  if (probability < 0.01) return "under 1%";
  return `${Math.round(100 * probability)}%`;
}

// The output of an uncalibrated model is not a probability, so only its direction is shown.
export function formatFakeProbability(pFake, isCalibrated) {
  if (isCalibrated) return `${formatPercent(pFake)} fake`;
  return pFake > 0.5 ? "leans to fake" : "leans to real";
}

export function formatNumber(value, maximumSignificantDigits = 4) {
  const options = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits };
  return value.toLocaleString("en", options).replace("-", "−");
}

export function formatFileSize(byteCount) {
  for (const { unit, unitBytes } of SIZE_UNITS) {
    if (byteCount >= unitBytes) return `${formatNumber(byteCount / unitBytes, 3)} ${unit}`;
  }
  return `${formatNumber(byteCount, 3)} bytes`;
}

// Returns null if the request is not waiting.
export function describeQueuePosition(queuePosition) {
  if (!queuePosition) return null;
  return `Waiting behind ${queuePosition} other request${queuePosition > 1 ? "s" : ""}…`;
}

// The tags are for programs. The page shows the verdict separately.
export function removeAnswerTags(text) {
  return text.replace(ANSWER_TAG_PATTERN, "");
}

export function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function formatSentence(text) {
  const terminator = /[.!?]$/.test(text) ? "" : ".";
  return capitalizeText(text) + terminator;
}

// Bidirectional control characters can make one file name display as another, so they are shown as \uXXXX.
export function escapeControlCharacters(text) {
  return text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) => {
    const hexCode = character.charCodeAt(0).toString(16).padStart(4, "0");
    return `\\u${hexCode}`;
  });
}

function padTwoDigits(value) {
  return String(value).padStart(2, "0");
}
