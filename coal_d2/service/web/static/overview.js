// The view of all belts.

import { hasActiveAlarm, renderAlarmList } from "./alarms.js";
import { requestApi } from "./api.js";
import { buildBeltHash } from "./belt.js";
import { createElement, getElement, showNotice, startPreview } from "./dom.js";
import { createMetricTiles, getFaultMessage, renderStateBadge } from "./readings.js";

const SUMMARY_TAG_NAMES = ["d50_mm", "d80_mm", "fines_area_percent", "tonnes_per_hour"];
const PREVIEW_INTERVAL_MS = 1000;

export class Overview {
  #cards;

  /** `status` is a response of /api/status, here and in `render`. */
  constructor(status) {
    this.#cards = status.cameras.map((camera) => new BeltCard(camera.name));
    getElement("belts").replaceChildren(...this.#cards.map((card) => card.element));
  }

  render(status) {
    for (const [index, camera] of status.cameras.entries()) {
      this.#cards[index].render(camera, hasActiveAlarm(status, camera.name));
    }
    renderAlarmList(getElement("open-alarms"), status.alarms, { showCamera: true });
    const button = getElement("acknowledge-all");
    button.disabled = status.unacknowledged === 0;
    button.onclick = () => acknowledgeAlarms(status.alarms);
  }

  destroy() {
    for (const card of this.#cards) card.stopPreview();
  }
}

class BeltCard {
  #badge = createElement("span");
  #metrics = createElement("div", { className: "metrics" });
  #message = createElement("p", { className: "muted" });

  constructor(cameraName) {
    const heading = createElement("div", { className: "heading" }, createElement("h2", {}, cameraName), this.#badge);
    const preview = createElement("div", { className: "preview" });
    const properties = { className: "panel", href: buildBeltHash(cameraName) };
    this.element = createElement("a", properties, heading, preview, this.#metrics, this.#message);
    this.stopPreview = startPreview(preview, cameraName, PREVIEW_INTERVAL_MS);
  }

  render(camera, hasAlarm) {
    this.element.classList.toggle("has-alarm", hasAlarm);
    renderStateBadge(this.#badge, camera);
    this.#metrics.replaceChildren(...createMetricTiles(camera, SUMMARY_TAG_NAMES));
    const message = getFaultMessage(camera);
    this.#message.textContent = message;
    this.#message.hidden = !message;
  }
}

async function acknowledgeAlarms(displayedAlarms) {
  const maxId = Math.max(0, ...displayedAlarms.map((alarm) => alarm.id));
  try {
    await requestApi("alarms/acknowledge", { method: "POST", body: { up_to: maxId } });
  } catch (error) {
    showNotice(`The alarms were not acknowledged: ${error.message}.`);
  }
}
