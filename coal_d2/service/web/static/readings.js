// Rendering of a camera's state and live values. `camera` is an element of /api/cameras.

import { createElement } from "./dom.js";
import { formatNumber, formatTagValue } from "./format.js";

const TAG_FORMATS = {
  d10_mm: { label: "D10", unit: "mm" },
  d50_mm: { label: "D50", unit: "mm" },
  d80_mm: { label: "D80", unit: "mm" },
  fines_area_percent: { label: "Fines", unit: "%" },
  load_area_percent: { label: "Load", unit: "%" },
  tonnes_per_hour: { label: "Flow", unit: "t/h" },
  speed_m_s: { label: "Speed", unit: "m/s", fractionDigits: 2 },
  shift_tonnes: { label: "This shift", unit: "t" },
};
const STATE_BADGES = {
  ok: { text: "Measuring", className: "" },
  still: { text: "Belt stopped", className: "idle" },
  starting: { text: "Starting", className: "idle" },
  dark: { text: "Dark", className: "fault" },
  frozen: { text: "Frozen", className: "fault" },
  lost: { text: "Camera lost", className: "fault" },
  blurred: { text: "Out of focus", className: "fault" },
  fouled: { text: "Lens fouled", className: "fault" },
  moved: { text: "Camera moved", className: "fault" },
  down: { text: "Restarting", className: "fault" },
};
const NO_MATERIAL_BADGE = { text: "No material", className: "idle" };

export const ALL_TAG_NAMES = Object.keys(TAG_FORMATS);

export function renderStateBadge(element, camera) {
  const isBeltEmpty = camera.state === "ok" && camera.quality.fines_area_percent === "stale";
  const badge = isBeltEmpty ? NO_MATERIAL_BADGE : STATE_BADGES[camera.state];
  element.textContent = badge.text;
  element.className = `state ${badge.className}`;
}

/** Returns the camera's status message if its flow cannot be measured, and "" otherwise. */
export function getFaultMessage(camera) {
  return camera.quality.tonnes_per_hour === "bad" ? camera.message : "";
}

/** Returns a tile for each of `tagNames`, followed by one for each class if there are several. */
export function createMetricTiles(camera, tagNames, bands = []) {
  const tiles = tagNames.map((tagName) => {
    const { label, unit, fractionDigits } = TAG_FORMATS[tagName];
    const tile = createMetricTile(label, formatTagValue(camera, tagName, fractionDigits), unit, camera.quality[tagName]);
    const isOutOfRange = bands.some((band) => band.figure === tagName && isOutsideBand(camera[tagName], band));
    tile.classList.toggle("out-of-range", isOutOfRange);
    return tile;
  });
  const classPercents = Object.entries(camera.class_percent);
  if (classPercents.length > 1) {
    for (const [className, percent] of classPercents) {
      tiles.push(createMetricTile(className, formatNumber(percent), "%", camera.quality.class_percent));
    }
  }
  return tiles;
}

function isOutsideBand(value, band) {
  return value != null && (value < (band.low ?? 0) || value > (band.high ?? Infinity));
}

function createMetricTile(label, valueText, unit, quality) {
  return createElement(
    "div",
    { className: `metric ${quality}` },
    createElement("span", {}, quality === "good" ? label : `${label} · ${quality}`),
    createElement("b", {}, valueText),
    createElement("small", {}, ` ${unit}`),
  );
}
