// HTTP client for the server. The token is stored only in this module, so a page reload discards it.

import { escapeControlCharacters } from "./format.js";

const CONNECTION_ERROR_MESSAGE = "The server cannot be reached. Check that allm serve is still running.";
const PRINTABLE_ASCII_PATTERN = /^[ -~]+$/;

let authorizationHeaders = {};

export class AuthenticationError extends Error {}

// Stores `token` for later requests, and returns the response body of `GET /models`.
export async function fetchServerInfo(token) {
  if (token && !PRINTABLE_ASCII_PATTERN.test(token)) throw new AuthenticationError();
  authorizationHeaders = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  try {
    response = await fetch("models", { headers: authorizationHeaders });
  } catch {
    throw new Error(CONNECTION_ERROR_MESSAGE);
  }
  if (!response.ok) throw parseErrorResponse(response.status, await response.text());
  return response.json();
}

// Throws if `file` was moved, deleted or changed after it was selected.
export async function validateFileAccess(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    const fileName = escapeControlCharacters(file.name);
    throw new Error(`${fileName} can no longer be read: it was moved, deleted or changed. Choose the file again.`);
  }
}

export function requestAnalysis(file, options, abortSignal, onEvent) {
  return streamUpload("review", file, options, abortSignal, onEvent);
}

export function requestReply(file, options, abortSignal, onEvent) {
  return streamUpload("chat", file, options, abortSignal, onEvent);
}

// Posts `file` to `route`, and calls `onEvent` for each upload progress event and each server event.
// Resolves to true on completion, and to false if `abortSignal` fires.
async function streamUpload(route, file, options, abortSignal, onEvent) {
  await validateFileAccess(file);
  if (abortSignal.aborted) return false;
  try {
    return await sendRequest(route, buildFormData(file, options), abortSignal, onEvent);
  } catch (error) {
    await validateFileAccess(file); // A file that disappears during the upload is reported as a network error.
    throw error;
  }
}

// Uses XMLHttpRequest because fetch does not report upload progress.
function sendRequest(route, formData, abortSignal, onEvent) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const request = new XMLHttpRequest();
  let parsedLength = 0;

  function dispatchCompleteLines() {
    if (request.status !== 200) return;
    const lines = request.responseText.slice(parsedLength).split("\n");
    lines.pop(); // The text after the last newline is an incomplete line.
    for (const line of lines) {
      const event = JSON.parse(line);
      if (event.event === "done") resolve(true);
      else if (event.event === "failed") reject(new Error(event.error));
      else onEvent(event);
      parsedLength += line.length + 1;
    }
  }

  request.upload.onprogress = ({ loaded, total }) => onEvent({ event: "upload", fraction: loaded / total });
  request.onprogress = dispatchCompleteLines;
  request.onabort = () => resolve(false);
  request.onerror = () => reject(new Error(CONNECTION_ERROR_MESSAGE));
  request.onload = () => {
    try {
      dispatchCompleteLines();
    } finally {
      // Has no effect if a "done" or "failed" event has already settled the promise.
      reject(parseErrorResponse(request.status, request.responseText));
    }
  };
  abortSignal.onabort = () => request.abort();

  request.open("POST", route);
  for (const [name, value] of Object.entries(authorizationHeaders)) request.setRequestHeader(name, value);
  request.send(formData);
  return promise;
}

// An option whose value is an array becomes one field for each element.
function buildFormData(file, options) {
  const formData = new FormData();
  for (const [name, optionValue] of Object.entries(options)) {
    const values = Array.isArray(optionValue) ? optionValue : [optionValue];
    for (const value of values) formData.append(name, value);
  }
  formData.append("file", file);
  return formData;
}

function parseErrorResponse(status, body) {
  if (status === 401) return new AuthenticationError();
  try {
    return new Error(JSON.parse(body).error);
  } catch {
    // The body is not JSON, for example a reverse proxy's error page.
    return new Error(`The server's response cannot be read (status ${status}).`);
  }
}
