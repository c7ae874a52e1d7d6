// A click often replaces its button with another, such as "Stop and analyze" with "Record". The second click of a double
// click or a double tap would then activate a control that the user has not seen.

const DOUBLE_CLICK_MS = 500;
const MAX_DISTANCE_PIXELS = 12;

let lastClick = null; // { control, event }

// Ignores the second click of a double click if it is on another control than the first.
export function guardDoubleClicks() {
  document.addEventListener("click", handleClick, { capture: true });
}

function handleClick(event) {
  if (!event.detail) return; // The click came from the keyboard or a script.
  const control = event.target.closest("button, label");
  if (lastClick?.control && lastClick.control !== control && isRepeatedClick(event, lastClick.event)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    lastClick = { control, event };
  }
}

// `detail` follows the system's double-click interval, but not every browser counts taps with it.
function isRepeatedClick(event, lastEvent) {
  const distancePixels = Math.hypot(event.clientX - lastEvent.clientX, event.clientY - lastEvent.clientY);
  const isRecent = event.timeStamp - lastEvent.timeStamp < DOUBLE_CLICK_MS;
  return distancePixels <= MAX_DISTANCE_PIXELS && (event.detail > 1 || isRecent);
}
