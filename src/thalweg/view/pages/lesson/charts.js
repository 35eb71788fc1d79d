// Paths over the valley, and losses by step.

function line(i, name, x, y, more) {
  const color = seriesColour(i);
  return { x, y, name, mode: "lines+markers", line: { color, width: 2 }, marker: { size: 5 }, ...more };
}

const FARTHEST = 1e9;
const STILL = { dragmode: false, margin: { l: 48, r: 8, t: 8, b: 42 } };
const titled = (text, more) => axis({ title: { text, standoff: 6 }, fixedrange: true, ...more });

const lastDrawn = new Map();

/** Every click renders the whole page, and few of them change a chart. */
function isUpToDate(id, runs) {
  const key = JSON.stringify([runs, byId(id).clientWidth, themed("--ink")]);
  const isSame = lastDrawn.get(id) === key;
  lastDrawn.set(id, key);
  return isSame;
}

/** Up to the first point that pixels could not count to, which is drawn nearer on the same line. */
function drawable(points) {
  const size = ({ w }) => Math.max(...w.map(Math.abs));
  const far = points.findIndex((point) => size(point) > FARTHEST);
  if (far < 0) return points;
  const [from, to] = [points[far - 1].w, points[far].w];
  const w = to.map((end, k) => from[k] + (end - from[k]) * (FARTHEST / size(points[far])));
  return [...points.slice(0, far), { w }];
}

function drawPaths(id, paths) {
  if (isUpToDate(id, paths)) return;
  const ticks = (from, to) => Array.from({ length: 61 }, (_, k) => from + ((to - from) * k) / 60);
  const [x, y] = [ticks(-0.5, 6), ticks(-2.5, 0.5)];
  const contours = {
    ...{ type: "contour", x, y, showscale: false, hoverinfo: "skip" },
    // Contours of the root are evenly spaced ellipses.
    z: y.map((w2) => x.map((w1) => Math.sqrt(surface([w1, w2])[0]))),
    contours: { coloring: "none", start: 0.5, end: 5, size: 0.5 },
    line: { color: themed("--line"), width: 1.2 },
  };
  const lowest = { x: [3], y: [-1], mode: "markers", hoverinfo: "skip" };
  lowest.marker = { symbol: "x-thin", size: 9, line: { width: 2, color: themed("--ink") } };
  const lines = paths.map(({ i, name, points }) =>
    line(i, name, ...[0, 1].map((k) => drawable(points).map(({ w }) => w[k])), {
      hovertemplate: "step %{pointNumber}: (%{x:.4~g}, %{y:.4~g})",
    }),
  );
  // Both axes have one scale, so that the valley has its true shape.
  const [{ l, r, t, b }, shape] = [STILL.margin, (y.at(-1) - y[0]) / (x.at(-1) - x[0])];
  draw(id, [contours, lowest, ...lines], {
    ...STILL,
    height: Math.round((byId(id).clientWidth - l - r) * shape) + t + b,
    xaxis: titled("w₁", { range: [x[0], x.at(-1)], showgrid: false }),
    yaxis: titled("w₂", { range: [y[0], y.at(-1)], showgrid: false }),
  });
}

function drawLosses(id, results) {
  if (isUpToDate(id, results)) return;
  const lines = results.map(({ i, name, points }) =>
    line(i, name, [...points.keys()], points.map(({ loss }) => loss || Number.MIN_VALUE), {
      mode: "lines",
      hovertemplate: "step %{x}: %{y:.4~g}",
    }),
  );
  // The axis has room for the latest run, unless that would flatten the others.
  const { points, diverges } = results.at(-1);
  const top = diverges ? 3 : clamped(Math.log10(Math.max(...points.map(({ loss }) => loss))) + 0.5, 3, 9);
  const goal = { type: "line", xref: "paper", x0: 0, x1: 1, y0: GOAL, y1: GOAL };
  draw(id, lines, {
    ...{ ...STILL, height: 240 },
    xaxis: titled("step", { range: [0, BUDGET] }),
    yaxis: titled("loss", { type: "log", range: [-5, top] }),
    shapes: [{ ...goal, line: { color: themed("--ink"), width: 1, dash: "dot" } }],
  });
}
