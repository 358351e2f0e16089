// Alarm lists.

import { buildApiUrl, requestApi } from "./api.js";
import { createElement, getElement, showNotice } from "./dom.js";
import { formatTime } from "./format.js";

export function hasActiveAlarm(status, cameraName) {
  return status.alarms.some((alarm) => alarm.camera === cameraName && alarm.active);
}

/** Updates `list` in place. An unchanged row stays in the DOM, so that a click in progress on it is not lost. */
export function renderAlarmList(list, alarms, { showCamera = false } = {}) {
  const existingRows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  const rows = alarms.map((alarm) => {
    const key = JSON.stringify(alarm);
    const row = existingRows.get(key) ?? createAlarmRow(alarm, showCamera);
    row.dataset.key = key;
    return row;
  });
  if (rows.length === 0) rows.push(createElement("li", { className: "muted" }, "There are none."));

  for (const row of [...list.children]) {
    if (!rows.includes(row)) row.remove();
  }
  for (const [index, row] of rows.entries()) {
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  }
}

function createAlarmRow(alarm, showCamera) {
  const row = createElement("li");
  if (alarm.active) row.className = "active";
  else if (!alarm.acknowledged) row.className = "unacknowledged";

  if (alarm.has_picture) row.append(createThumbnailButton(alarm));
  row.append(createElement("div", {}, alarm.message, createElement("small", {}, formatDetails(alarm, showCamera))));
  if (!alarm.acknowledged) row.append(createAcknowledgeButton(alarm));
  return row;
}

function formatDetails(alarm, showCamera) {
  const details = [];
  if (showCamera) details.push(alarm.camera || "The service");
  details.push(formatTime(alarm.raised));
  if (alarm.count > 1) details.push(`the largest of ${alarm.count}`);
  details.push(alarm.active ? "active" : `ended ${formatTime(alarm.cleared, { showDate: false })}`);
  if (alarm.acknowledged) details.push("acknowledged");
  return details.join(" · ");
}

function createThumbnailButton(alarm) {
  // The snapshot is replaced whenever the message is, so the message serves as a cache key.
  const snapshotUrl = buildApiUrl(`alarms/${alarm.id}/picture.jpg`, { version: alarm.message });

  function openSnapshotDialog() {
    getElement("snapshot-title").textContent = `${alarm.camera}: ${alarm.message}`;
    getElement("snapshot-image").src = snapshotUrl;
    getElement("snapshot-dialog").showModal();
  }

  const image = createElement("img", { src: snapshotUrl, alt: "Show the picture", loading: "lazy" });
  return createElement("button", { className: "thumbnail", onclick: openSnapshotDialog }, image);
}

function createAcknowledgeButton(alarm) {
  const button = createElement("button", {}, "Acknowledge");
  button.onclick = async () => {
    try {
      await requestApi(`alarms/${alarm.id}/acknowledge`, { method: "POST" });
      button.remove();
    } catch (error) {
      showNotice(`The alarm was not acknowledged: ${error.message}.`);
    }
  };
  return button;
}
