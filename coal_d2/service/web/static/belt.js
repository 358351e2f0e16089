// The detailed view of one belt.

import { renderAlarmList } from "./alarms.js";
import { buildApiUrl, requestApi, startPolling } from "./api.js";
import { createPassingChart, createTrendCharts, interpolatePassing } from "./charts.js";
import { createElement, getElement, showNotice, startPreview } from "./dom.js";
import { DAY, HOUR, formatNumber, formatTagValue, formatTime } from "./format.js";
import { ALL_TAG_NAMES, createMetricTiles, getFaultMessage, renderStateBadge } from "./readings.js";
import { openSetupDialog } from "./setup.js";

const TREND_DURATIONS = { "1 h": HOUR, "8 h": 8 * HOUR, Day: DAY, Week: 7 * DAY, Month: 30 * DAY };
const POLL_INTERVALS_MS = {
  preview: 200,
  setup: 2000,
  sizes: 2000,
  alarms: 2000,
  shortTrend: 5000,
  shifts: 10000,
  longTrend: 60000,
};
const DOWNLOAD_PATHS_BY_LINK_ID = { "trend-csv": "trend.csv", report: "report.html", "alarms-csv": "alarms.csv" };
const ALARM_COUNT = 30;
const SHIFT_COUNT = 9;

let trendDuration = HOUR; // the selection persists across belts

export function buildBeltHash(cameraName) {
  return `#belt=${encodeURIComponent(cameraName)}`;
}

export class BeltView {
  #cameraName;
  #status;
  #hasGangue;
  #bands = [];
  #cleanups = [];
  #stopTrendPolling = () => {};

  /** `status` is a response of /api/status, here and in `render`. */
  constructor(status, cameraName) {
    this.#status = status;
    this.#cameraName = cameraName;
    const classNames = Object.keys(this.#getCamera().class_percent);
    this.#hasGangue = classNames.some((name) => name.trim().toLowerCase() === "gangue");

    getElement("belt-name").textContent = cameraName;
    for (const id of ["target", "belt-alarms", "shifts"]) getElement(id).replaceChildren();
    getElement("shifts-csv").href = buildApiUrl("shifts.csv", { camera: cameraName });
    getElement("open-setup").onclick = () => {
      openSetupDialog(cameraName).catch((error) => showNotice(`Set-up could not be opened: ${error.message}.`));
    };

    this.#cleanups.push(startPreview(getElement("belt-preview"), cameraName, POLL_INTERVALS_MS.preview));
    this.#poll("alarms", { count: ALARM_COUNT }, (alarms) => renderAlarmList(getElement("belt-alarms"), alarms));
    this.#poll("shifts", { count: SHIFT_COUNT }, (shifts) => renderShiftTable(shifts, this.#hasGangue));
    // The setup is polled only until the first request succeeds.
    const stopSetupPolling = this.#poll("setup", {}, (setup) => {
      stopSetupPolling();
      this.#bands = setup.bands;
      this.#startPassingChart(setup);
      this.#startTrendCharts();
    });
  }

  render(status) {
    this.#status = status;
    const camera = this.#getCamera();
    renderStateBadge(getElement("belt-state"), camera);
    getElement("belt-message").textContent = getFaultMessage(camera);
    getElement("belt-metrics").replaceChildren(...createMetricTiles(camera, ALL_TAG_NAMES, this.#bands));
  }

  destroy() {
    this.#stopTrendPolling();
    for (const cleanup of this.#cleanups) cleanup();
  }

  #getCamera() {
    return this.#status.cameras.find((camera) => camera.name === this.#cameraName);
  }

  /** Polls a route for this camera until the view is destroyed, or the returned function is called. */
  #poll(path, query, onResult) {
    const fetchResult = () => requestApi(path, { query: { camera: this.#cameraName, ...query } });
    const stopPolling = startPolling(fetchResult, onResult, POLL_INTERVALS_MS[path]);
    this.#cleanups.push(stopPolling);
    return stopPolling;
  }

  #startPassingChart(setup) {
    const targetPoints = setup.target.sort((a, b) => a.size_mm - b.size_mm);
    const chart = createPassingChart(getElement("curve"), targetPoints);
    this.#cleanups.push(chart.destroy);
    this.#poll("sizes", {}, ({ passing, quality }) => {
      chart.update(passing);
      const badges = passing ? targetPoints.map((point) => createTargetBadge(point, passing)) : [];
      getElement("target").replaceChildren(...badges);
      getElement("curve-caption").textContent = formatCurveCaption(passing, quality, setup.window_seconds);
    });
  }

  #startTrendCharts() {
    const charts = createTrendCharts(getElement("trends"), this.#bands, this.#hasGangue);
    this.#cleanups.push(charts.destroy);
    this.#selectTrendDuration(charts, trendDuration);
  }

  #selectTrendDuration(charts, selectedDuration) {
    trendDuration = selectedDuration;
    const buttons = Object.entries(TREND_DURATIONS).map(([label, duration]) => {
      const onclick = () => this.#selectTrendDuration(charts, duration);
      return createElement("button", { ariaPressed: duration === selectedDuration, onclick }, label);
    });
    getElement("trend-durations").replaceChildren(...buttons);

    const fetchTrend = () => requestApi("trend", { query: this.#buildTrendQuery() });
    const renderTrend = (trend) => {
      charts.update(trend.points);
      for (const [id, path] of Object.entries(DOWNLOAD_PATHS_BY_LINK_ID)) {
        getElement(id).href = buildApiUrl(path, this.#buildTrendQuery());
      }
    };
    const intervalMs = selectedDuration > HOUR ? POLL_INTERVALS_MS.longTrend : POLL_INTERVALS_MS.shortTrend;
    this.#stopTrendPolling();
    this.#stopTrendPolling = startPolling(fetchTrend, renderTrend, intervalMs);
  }

  #buildTrendQuery() {
    const end = Math.round(this.#status.time);
    return { camera: this.#cameraName, start: end - trendDuration, end };
  }
}

function formatCurveCaption(passing, quality, windowSeconds) {
  if (!passing) return "Nothing has been measured.";
  return quality === "good" ? `by mass, over the last ${windowSeconds} s` : "stale: of the last material";
}

function createTargetBadge(targetPoint, passing) {
  const { size_mm: size, low, high } = targetPoint;
  const percent = interpolatePassing(passing, size);
  let arrow = "";
  if (percent != null && percent < low) arrow = " ▼";
  if (percent != null && percent > high) arrow = " ▲";
  const properties = { className: arrow ? "out-of-range" : "", title: `The target is ${low} to ${high}%` };
  return createElement("span", properties, `${size} mm: ${formatNumber(percent, 0)}%${arrow}`);
}

function renderShiftTable(shifts, hasGangue) {
  const formatTotal = (shift, value, fractionDigits) => formatNumber(shift.seconds ? value : null, fractionDigits);
  const formattersByHeader = {
    Shift: (shift) => `${shift.name}, ${formatTime(shift.start, { showSeconds: false })}`,
    Tonnes: (shift) => formatTotal(shift, shift.tonnes),
    "D50 (mm)": (shift) => formatTagValue(shift, "d50_mm"),
    "Gangue (%)": (shift) => formatNumber(shift.gangue_percent),
    Oversize: (shift) => formatTotal(shift, shift.oversize, 0),
    Foreign: (shift) => formatTotal(shift, shift.foreign, 0),
    Measured: (shift) => `${formatNumber(shift.seconds / HOUR)} h`,
  };
  if (!hasGangue) delete formattersByHeader["Gangue (%)"];

  const rows = [createTableRow("th", Object.keys(formattersByHeader))];
  for (const shift of shifts) {
    const cellTexts = Object.values(formattersByHeader).map((formatCell) => formatCell(shift));
    rows.push(createTableRow("td", cellTexts));
  }
  getElement("shifts").replaceChildren(...rows);
}

function createTableRow(cellTagName, cellTexts) {
  return createElement("tr", {}, ...cellTexts.map((text) => createElement(cellTagName, {}, text)));
}
