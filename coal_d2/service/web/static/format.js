// Formatting of numbers and times. Times are Unix timestamps in seconds.

export const HOUR = 3600;
export const DAY = 24 * HOUR;
export const MISSING_VALUE = "–";

let plantTimeZone; // undefined selects the browser's time zone

export function formatNumber(value, fractionDigits) {
  if (value == null) return MISSING_VALUE;
  fractionDigits ??= Math.abs(value) >= 100 ? 0 : 1;
  return value.toLocaleString("en", { minimumFractionDigits: fractionDigits, maximumFractionDigits: fractionDigits });
}

/** A percentile that falls among the fines has only an upper bound, which is formatted as "<8". */
export function formatTagValue(values, tagName, fractionDigits) {
  const upperBound = values[tagName.replace("_mm", "_under_mm")];
  if (values[tagName] == null && upperBound != null) return `<${formatNumber(upperBound, 0)}`;
  return formatNumber(values[tagName], fractionDigits);
}

export function setPlantTimeZone(timeZone) {
  plantTimeZone = timeZone ?? undefined;
}

export function toPlantDate(timestamp) {
  const date = new Date(timestamp * 1000);
  return plantTimeZone ? uPlot.tzDate(date, plantTimeZone) : date;
}

export function formatTime(timestamp, { showDate = true, showSeconds = true } = {}) {
  const options = { hour: "2-digit", minute: "2-digit", timeZone: plantTimeZone };
  if (showSeconds) options.second = "2-digit";
  if (showDate) Object.assign(options, { day: "numeric", month: "short" });
  return new Date(timestamp * 1000).toLocaleString("en-GB", options);
}

export function formatDate(timestamp) {
  return new Date(timestamp * 1000).toLocaleString("en-GB", { day: "numeric", month: "short", timeZone: plantTimeZone });
}
