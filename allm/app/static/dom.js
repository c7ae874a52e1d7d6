// DOM helpers. Elements are never parsed from strings, so text from a file or a model cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const DOWNLOAD_URL_LIFETIME_MS = 60_000;

export function getElement(id) {
  return document.getElementById(id);
}

// Each child is a node, a string or an array of these. Falsy children are skipped.
export function createElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

export function createSvgElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

export function downloadBlob(blob, fileName) {
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
}

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}
