// The chat box of one audio LLM about one file. The server keeps no state, so the turns are stored here.

import { AuthenticationError, requestReply } from "./api-client.js";
import { createElement } from "./dom.js";
import { describeQueuePosition, formatSentence, removeAnswerTags } from "./format.js";

const SOURCE_NOTES = {
  llm: "Written by the model, and checked against the measurements.",
  template: "Standard wording, in place of some or all of the model's own.",
};
const UNVERIFIED_NOTE = "Written by the model, and not checked.";
const PENDING_NOTE = "Analyzing the recording…";
const AUTHENTICATION_NOTE = "The server no longer accepts the token. Reload the page, and enter it again.";

// Returns { element, turns, cancel }. `options` has the `model` and `per_channel` fields of `POST /chat`.
// `displayedWarnings` are the warnings that the page already shows for the model.
export function createChat(file, options, displayedWarnings) {
  const turns = []; // The `turn` event of each completed reply.
  const knownWarnings = new Set(displayedWarnings);
  let abortController = null;

  const transcript = createElement("div", { class: "transcript", role: "log" });
  const statusLine = createElement("p", { class: "chat-status muted interactive-only", role: "status" });
  const input = createElement("input", {
    type: "text",
    autocomplete: "off",
    placeholder: "Why do you think so?",
    "aria-label": `Question for ${options.model}`,
  });
  const askButton = createElement("button", { class: "primary" }, "Ask");
  const stopButton = createElement("button", { type: "button", hidden: "" }, "Stop");
  const clearButton = createElement("button", { type: "button", class: "link", hidden: "" }, "Clear");
  const form = createElement("form", { class: "row interactive-only" }, input, askButton, stopButton, clearButton);
  const heading = createElement("h4", {}, "Questions");
  const element = createElement("section", { class: "chat interactive-only" }, heading, transcript, statusLine, form);

  function updateControls() {
    const isPending = abortController !== null;
    askButton.hidden = isPending;
    stopButton.hidden = !isPending;
    clearButton.hidden = isPending || !turns.length;
    element.classList.toggle("interactive-only", !turns.length); // The report omits an empty chat.
  }

  function completeTurn(turnElement, turn) {
    const isVerified = turn.score !== null || turn.rationale_source !== "llm";
    const newWarnings = turn.warnings.filter((warning) => !knownWarnings.has(warning));
    for (const warning of newWarnings) knownWarnings.add(warning);
    turnElement.append(
      createElement("p", { class: "muted" }, isVerified ? SOURCE_NOTES[turn.rationale_source] : UNVERIFIED_NOTE),
      ...newWarnings.map((warning) => createElement("p", { class: "warning" }, warning)),
    );
    turnElement.classList.remove("interactive-only");
    turns.push(turn);
  }

  // Resolves to true once the reply is complete. An incomplete turn is removed, since the model will not receive it.
  async function streamTurn(question) {
    const replyElement = createElement("p", { class: "reply" });
    const questionElement = createElement("p", { class: "question" }, question);
    const turnElement = createElement("div", { class: "turn interactive-only" }, questionElement, replyElement);
    const history = turns.map((turn) => ({ question: turn.question, reply: turn.reply }));
    transcript.append(turnElement);

    function handleEvent({ event: eventName, ...fields }) {
      if (eventName === "sentence") replyElement.append(`${removeAnswerTags(fields.text)} `);
      if (eventName === "turn") {
        if (!replyElement.textContent.trim()) replyElement.append(formatSentence(fields.verdict)); // Only a tag.
        completeTurn(turnElement, fields);
      }
      const isWaiting = !replyElement.textContent;
      const status = isWaiting ? (describeQueuePosition(fields.queue_position) ?? PENDING_NOTE) : "";
      if (statusLine.textContent !== status) statusLine.textContent = status;
    }

    try {
      const fields = { ...options, question, history: JSON.stringify(history) };
      await requestReply(file, fields, abortController.signal, handleEvent);
    } finally {
      if (turns.length === history.length) turnElement.remove();
    }
    return turns.length > history.length;
  }

  async function askQuestion(question) {
    abortController = new AbortController();
    input.value = "";
    input.focus();
    statusLine.textContent = PENDING_NOTE;
    statusLine.classList.remove("error-message");
    updateControls();
    let isAnswered = false;
    try {
      isAnswered = await streamTurn(question);
      statusLine.textContent = isAnswered ? "" : "Stopped.";
    } catch (error) {
      statusLine.textContent = error instanceof AuthenticationError ? AUTHENTICATION_NOTE : error.message;
      statusLine.classList.add("error-message");
    }
    if (!isAnswered) input.value ||= question;
    abortController = null;
    updateControls();
  }

  function cancel() {
    abortController?.abort();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    const question = input.value.trim();
    if (question && !abortController) askQuestion(question);
  };
  stopButton.onclick = () => {
    cancel();
    input.focus();
  };
  clearButton.onclick = () => {
    turns.length = 0;
    transcript.replaceChildren();
    for (const warning of knownWarnings.difference(new Set(displayedWarnings))) knownWarnings.delete(warning);
    statusLine.textContent = "";
    updateControls();
    input.focus();
  };
  return { element, turns, cancel };
}
