// Draws the plots that mpt/runs/plots.py describes.
"use strict";

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function number(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-2 || size >= 1e9)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(4));
}

const percent = (value) => (value == null ? "" : `${Math.round(value * 100)}%`);

function seconds(value) {
  if (value == null) return "";
  if (value < 600) return `${number(value)} s`;
  return value < 18000 ? `${+(value / 60).toFixed(1)} min` : `${+(value / 3600).toFixed(1)} h`;
}

function seriesOptions(curve, format) {
  const stroke = () => color(curve.color);
  const stepped = uPlot.paths.stepped({ align: 1 });
  const dots = (size) => ({ show: true, size, stroke, fill: stroke });
  const styles = {
    line: { points: curve.x.length === 1 ? dots(6) : { show: false } },
    faint: { stroke: () => `${color(curve.color)}55`, width: 1 },
    dotted: { points: curve.x.length < 80 ? dots(6) : { show: false } },
    marks: { paths: () => null, points: dots(7) },
    stepped: { paths: stepped },
    area: { paths: stepped, fill: stroke, width: 0 },
  };
  const base = { label: curve.label, stroke, width: 1.75, spanGaps: true, points: { show: false } };
  return { ...base, value: (_, value) => format(value), ...styles[curve.style] };
}

// Areas are drawn from the top of the stack down, each over the last; the legend keeps their own values.
function stack(curves) {
  let total = curves[0].y.map(() => 0);
  return curves.map((curve) => {
    total = total.map((sum, i) => sum + curve.y[i]);
    return { ...curve, y: total, own: curve.y };
  }).reverse();
}

function yScale(kind) {
  const padded = (_, low, high) => [low / 1.15, high * 1.15];
  return {
    linear: {},
    log: { distr: 3, range: padded },
    log2: { distr: 3, log: 2, range: (_, low, high) => [low / 2, high * 2] },
    share: { range: [0, 1] },
    "from zero": { range: (_, low, high) => [Math.min(0, low), high * 1.1 || 1] },
  }[kind];
}

function axis(format, options) {
  const line = { stroke: () => color("line"), width: 1 };
  const values = (_, ticks) => ticks.map(format);
  return { stroke: () => color("muted"), font: "11px sans-serif", grid: line, ticks: { show: false }, values, ...options };
}

const roomFor = (_, labels) => Math.max(58, ...(labels ?? []).map((label) => 8 + 7 * (label ?? "").length));

function draw(plot, parent) {
  const card = parent.appendChild(document.createElement("section"));
  card.className = "card";
  card.appendChild(document.createElement("h3")).textContent = plot.title;
  const holder = card.appendChild(document.createElement("div"));

  const stacked = plot.curves[0].style === "area";
  const curves = stacked ? stack(plot.curves) : plot.curves;
  const formatX = plot.x === "seconds" ? seconds : number;
  const formatY = plot.y === "share" ? percent : number;
  const series = curves.map((curve) => seriesOptions(curve, formatY));
  if (stacked) series.forEach((each, i) => (each.value = (_, __, ___, row) => percent(curves[i].own[row])));

  const size = () => ({ width: holder.clientWidth, height: stacked ? 140 : 200 });
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((m) => m * 10 ** power));
  const chart = new uPlot({
    ...size(),
    scales: { x: { time: false }, y: yScale(plot.y) },
    axes: [
      axis(formatX, { size: 26, space: 70, ...(plot.x === "step" && { incrs: wholeSteps }) }),
      axis(formatY, { size: roomFor, space: 26 }),
    ],
    series: [{ label: plot.x === "step" ? "step" : "time", value: (_, value) => formatX(value) }, ...series],
    legend: { markers: { width: 0, fill: (_, i) => series[i - 1].stroke() } },
    cursor: { y: false, sync: { key: plot.x } },
  }, uPlot.join(curves.map((curve) => [curve.x, curve.y])), holder);

  new ResizeObserver(() => chart.width !== holder.clientWidth && chart.setSize(size())).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.redraw(false));
  return chart;
}

const plots = JSON.parse(document.getElementById("plots").textContent);
const charts = [...document.querySelectorAll("[data-plots]")].flatMap((parent) =>
  plots[parent.dataset.plots].map((plot) => draw(plot, parent)));
