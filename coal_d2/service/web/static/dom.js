// DOM utilities. Text is only ever inserted as text nodes, so that a name cannot inject markup.

import { requestApi, startPolling } from "./api.js";

const NOTICE_DURATION_MS = 6000;

export function getElement(id) {
  return document.getElementById(id);
}

/** Children that are null, undefined or false are skipped. */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

/** Displays `blob` in an <img>, or hides the element if `blob` is null. */
export function setImageBlob(image, blob) {
  URL.revokeObjectURL(image.src);
  image.hidden = !blob;
  if (blob) image.src = URL.createObjectURL(blob);
}

/** Displays a camera's live image in `container`. Returns a function that stops the updates. */
export function startPreview(container, cameraName, intervalMs) {
  const image = createElement("img", { alt: `The live picture of ${cameraName}`, hidden: true });
  const placeholder = createElement("p", {}, "There is no picture.");
  container.replaceChildren(placeholder, image);

  function fetchPreview() {
    return requestApi("picture.jpg", { query: { camera: cameraName } }).catch(() => null);
  }

  function renderPreview(blob) {
    placeholder.hidden = Boolean(blob);
    setImageBlob(image, blob);
  }

  return startPolling(fetchPreview, renderPreview, intervalMs);
}

export function showNotice(text) {
  const notice = getElement("notice");
  notice.textContent = text;
  notice.hidden = false;
  setTimeout(() => {
    notice.hidden = true;
  }, NOTICE_DURATION_MS);
}
