// The entry point: polls the service's status, and routes between the overview and the view of one belt.

import { hasActiveAlarm } from "./alarms.js";
import { requestApi, startPolling } from "./api.js";
import { BeltView, buildBeltHash } from "./belt.js";
import { createElement, getElement } from "./dom.js";
import { formatTime, setPlantTimeZone } from "./format.js";
import { Overview } from "./overview.js";

const STATUS_INTERVAL_MS = 1000;

let lastStatus = null;
let currentView = null;
let currentViewKey = null; // the view is rebuilt when this changes

function createTab(text, href, isCurrent) {
  return createElement("a", { href, ariaCurrent: isCurrent ? "page" : null }, text);
}

/** Shows the belt `selectedName`, or the overview if that is undefined. */
function switchView(cameraNames, selectedName) {
  const isOverview = selectedName === undefined;
  currentView?.destroy();
  getElement("overview").hidden = !isOverview;
  getElement("belt").hidden = isOverview;
  const beltTabs = cameraNames.map((name) => createTab(name, buildBeltHash(name), name === selectedName));
  getElement("tabs").replaceChildren(createTab("All belts", "#", isOverview), ...beltTabs);
  currentView = isOverview ? new Overview(lastStatus) : new BeltView(lastStatus, selectedName);
}

function renderPage() {
  if (!lastStatus) return;
  const cameraNames = lastStatus.cameras.map((camera) => camera.name);
  const selectedName = cameraNames.find((name) => buildBeltHash(name) === location.hash);
  const viewKey = JSON.stringify([cameraNames, selectedName]);
  if (viewKey !== currentViewKey) {
    currentViewKey = viewKey;
    switchView(cameraNames, selectedName);
  }

  const beltTabs = [...getElement("tabs").children].slice(1);
  for (const [index, name] of cameraNames.entries()) {
    beltTabs[index].classList.toggle("has-alarm", hasActiveAlarm(lastStatus, name));
  }
  getElement("plant-name").textContent = lastStatus.name;
  getElement("clock").textContent = formatTime(lastStatus.time);
  const titlePrefix = lastStatus.unacknowledged ? `(${lastStatus.unacknowledged}) ` : "";
  document.title = titlePrefix + (selectedName ?? lastStatus.name);
  currentView.render(lastStatus);
}

function renderConnectionState(isConnected) {
  document.body.classList.toggle("offline", !isConnected);
  const banner = getElement("offline");
  banner.hidden = isConnected;
  banner.textContent = "The connection to the service is lost.";
  if (lastStatus) banner.textContent += ` Nothing here has been renewed since ${formatTime(lastStatus.time)}.`;
}

/** `status` is null if the request failed. */
function handleStatus(status) {
  renderConnectionState(status !== null);
  if (status === null) return;
  lastStatus = status;
  setPlantTimeZone(status.timezone);
  renderPage();
}

addEventListener("hashchange", renderPage);
startPolling(() => requestApi("status").catch(() => null), handleStatus, STATUS_INTERVAL_MS);
