// The passing curve and the trend charts, drawn with uPlot.

import { createElement } from "./dom.js";
import { DAY, MISSING_VALUE, formatDate, formatNumber, formatTime, toPlantDate } from "./format.js";

const COLORS = {
  blue: "#56b4e9",
  lightBlue: "#b9def5",
  darkBlue: "#3a7fb0",
  green: "#4cc38a",
  translucentGreen: "#4cc38a22",
  amber: "#f0b13c",
  pink: "#cc79a7",
};
const AXIS_STYLE = {
  stroke: "#97a6b6",
  grid: { stroke: "#2c3b4b", width: 1 },
  ticks: { show: false },
  font: "12px system-ui",
};
const LOGARITHMIC_DISTRIBUTION = 3; // uPlot's code for a log scale
const RANGE_PADDING_FACTOR = 1.1;
const EMPTY_SIZE_RANGE_MM = [10, 200];
const SIZE_TICKS_MM = [
  0.1, 0.2, 0.3, 0.5, 0.7, 1, 2, 3, 5, 7, 10, 20, 30, 50, 70, 100, 200, 300, 500, 700, 1000, 2000, 3000, 5000, 7000,
];
const TREND_HEIGHT_PX = 175;
const TREND_CHARTS = [
  {
    title: "Size (mm)",
    lines: [
      { tagName: "d80_mm", label: "D80", color: COLORS.lightBlue },
      { tagName: "d50_mm", label: "D50", color: COLORS.blue },
      { tagName: "d10_mm", label: "D10", color: COLORS.darkBlue },
    ],
  },
  { title: "Flow (t/h, an estimate)", lines: [{ tagName: "tonnes_per_hour", label: "Flow", color: COLORS.blue }] },
  {
    title: "Shares (%)",
    lines: [
      { tagName: "load_area_percent", label: "Load", color: COLORS.blue },
      { tagName: "fines_area_percent", label: "Fines", color: COLORS.amber },
      { tagName: "gangue_percent", label: "Gangue", color: COLORS.pink },
    ],
  },
  { title: "Belt speed (m/s)", lines: [{ tagName: "speed_m_s", label: "Speed", color: COLORS.blue }] },
];

/** Creates an empty plot that follows the width of `container`. `getHeight` maps a width to a height, in pixels. */
function createResponsivePlot(container, options, getHeight) {
  const getSize = () => ({ width: container.clientWidth, height: getHeight(container.clientWidth) });
  const emptyData = options.series.map(() => []);
  const plot = new uPlot({ ...options, ...getSize() }, emptyData, container);
  const observer = new ResizeObserver(() => {
    if (container.clientWidth !== plot.width) plot.setSize(getSize());
  });
  observer.observe(container);

  function destroy() {
    observer.disconnect();
    plot.destroy();
  }

  return { plot, destroy };
}

/** Returns the percent passing `size`, interpolated in log size, or null if `size` is among the fines. */
export function interpolatePassing(passing, size) {
  const { size: sizes, mass: percents } = passing;
  const upper = sizes.findIndex((curveSize) => curveSize >= size);
  if (upper < 0) return 100;
  if (upper === 0) {
    const isBelowCurve = size < 0.999 * sizes[0]; // with a tolerance for rounding
    return isBelowCurve && percents[0] > 0 ? null : percents[0];
  }
  const lower = upper - 1;
  const weight = Math.log(size / sizes[lower]) / Math.log(sizes[upper] / sizes[lower]);
  return percents[lower] + weight * (percents[upper] - percents[lower]);
}

/** Returns the height at which the chart and its legend are as tall as the 16:10 preview beside them. */
function getPassingChartHeight(width) {
  const minHeight = 230;
  const legendHeight = 64;
  return Math.max(minHeight, Math.round((width * 10) / 16) - legendHeight);
}

function getSizeRange(_plot, min, max) {
  return min ? [min / RANGE_PADDING_FACTOR, max * RANGE_PADDING_FACTOR] : EMPTY_SIZE_RANGE_MM;
}

function buildPassingOptions(hasTarget) {
  const formatPercent = (_plot, percent) => `${formatNumber(percent)}%`;
  const sizeAxis = {
    ...AXIS_STYLE,
    label: "Sieve size (mm)",
    labelFont: AXIS_STYLE.font,
    labelSize: 16,
    size: 28,
    splits: (_plot, _axisIndex, min, max) => SIZE_TICKS_MM.filter((tick) => tick >= min && tick <= max),
    filter: (_plot, ticks) => ticks,
    values: (_plot, ticks) => ticks,
  };
  const percentAxis = { ...AXIS_STYLE, values: (_plot, ticks) => ticks.map((tick) => `${tick}%`) };
  const series = [
    { label: "Size", value: (_plot, size) => `${formatNumber(size)} mm` },
    { label: "Passing", value: formatPercent, stroke: COLORS.blue, width: 2.5, spanGaps: true, points: { show: false } },
  ];
  const bands = [];
  if (hasTarget) {
    bands.push({ series: [series.length, series.length + 1], fill: COLORS.translucentGreen });
    for (const label of ["Target max", "Target min"]) {
      series.push({ label, value: formatPercent, stroke: COLORS.green, spanGaps: true, points: { show: true, size: 4 } });
    }
  }
  return {
    scales: { x: { time: false, distr: LOGARITHMIC_DISTRIBUTION, range: getSizeRange }, y: { range: [0, 100] } },
    axes: [sizeAxis, percentAxis],
    series,
    bands,
    cursor: { drag: { x: false } },
  };
}

/** Returns `{ update(passing), destroy() }`. `targetPoints` must be sorted by size. */
export function createPassingChart(container, targetPoints) {
  const hasTarget = targetPoints.length > 0;
  const targetData = ["size_mm", "high", "low"].map((key) => targetPoints.map((point) => point[key]));
  const { plot, destroy } = createResponsivePlot(container, buildPassingOptions(hasTarget), getPassingChartHeight);

  function update(passing) {
    const curveData = passing ? [passing.size, passing.mass] : [[], []];
    plot.setData(hasTarget ? uPlot.join([curveData, targetData]) : curveData);
  }

  return { update, destroy };
}

function formatTimeTicks(_plot, ticks, _axisIndex, _tickSpacingPx, tickIntervalSeconds) {
  if (tickIntervalSeconds >= DAY) return ticks.map((tick) => formatDate(tick));
  return ticks.map((tick) => formatTime(tick, { showDate: false, showSeconds: false }));
}

/** Returns the indices of the values between two gaps, which need a marker because no line reaches them. */
function findIsolatedPoints(plot, seriesIndex) {
  const values = plot.data[seriesIndex];
  const isIsolated = (index) => values[index] != null && values[index - 1] == null && values[index + 1] == null;
  return [...values.keys()].filter(isIsolated);
}

function drawLimitLines(plot, limits) {
  const { ctx: context, bbox } = plot;
  context.save();
  context.strokeStyle = COLORS.green;
  context.lineWidth = devicePixelRatio;
  context.setLineDash([6, 6]);
  context.beginPath();
  for (const limit of limits) {
    const y = plot.valToPos(limit, "y", true);
    context.moveTo(bbox.left, y);
    context.lineTo(bbox.left + bbox.width, y);
  }
  context.stroke();
  context.restore();
}

function buildTrendOptions(title, lines, limits) {
  const timeSeries = {
    label: "Time",
    value: (_plot, time) => (time == null ? MISSING_VALUE : formatTime(time, { showSeconds: false })),
  };
  const valueSeries = lines.map(({ label, color }) => ({
    label,
    stroke: color,
    width: 1.75,
    value: (_plot, value) => formatNumber(value),
    points: { show: false, size: 5, fill: color, filter: findIsolatedPoints },
  }));

  function getValueRange(_plot, _min, max) {
    const upperLimit = RANGE_PADDING_FACTOR * Math.max(max ?? 0, ...limits);
    return [0, upperLimit || 1];
  }

  return {
    title,
    tzDate: toPlantDate,
    scales: { y: { range: getValueRange } },
    axes: [{ ...AXIS_STYLE, size: 28, space: 70, values: formatTimeTicks }, AXIS_STYLE],
    series: [timeSeries, ...valueSeries],
    cursor: { sync: { key: "trends" }, drag: { x: false } },
    hooks: { drawAxes: [(plot) => drawLimitLines(plot, limits)] },
  };
}

function createTrendChart(container, title, lines, bands) {
  const tagNames = lines.map((line) => line.tagName);
  const limits = bands
    .filter((band) => tagNames.includes(band.figure))
    .flatMap((band) => [band.low, band.high])
    .filter((limit) => limit != null);
  const options = buildTrendOptions(title, lines, limits);
  const { plot, destroy } = createResponsivePlot(container, options, () => TREND_HEIGHT_PX);

  function update(points) {
    plot.setData(["time", ...tagNames].map((key) => points.map((point) => point[key])));
  }

  return { update, destroy };
}

/** Returns `{ update(points), destroy() }`. The limits of `bands` are drawn as dashed lines. */
export function createTrendCharts(container, bands, hasGangue) {
  container.replaceChildren();
  const charts = TREND_CHARTS.map(({ title, lines }) => {
    const visibleLines = lines.filter((line) => hasGangue || line.tagName !== "gangue_percent");
    const chartContainer = createElement("div", { className: "chart" });
    container.append(chartContainer);
    return createTrendChart(chartContainer, title, visibleLines, bands);
  });
  return {
    update: (points) => charts.forEach((chart) => chart.update(points)),
    destroy: () => charts.forEach((chart) => chart.destroy()),
  };
}
