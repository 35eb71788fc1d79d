// A chart for each quantity. Plotly draws it still; the veil and the pointer work on a layer above.

const MARGIN = { l: 60, r: 16, t: 4, b: 38 };
const MOST_DOTS = 25;

function makeChart(panel) {
  const [veil, band] = ["veil", "band"].map((className) => element("div", { className }));
  const [caption, area] = [element("figcaption"), element("div", { className: "area" }, veil, band)];
  const canvas = element("div", { id: `chart-${panel}`, role: "img", ariaLabel: titles[panel] });
  area.style.inset = `${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
  band.hidden = true;
  byId("charts").append(element("figure", {}, caption, element("div", { className: "plot" }, canvas, area)));
  return { panel, caption, canvas, area, veil, band };
}

const charts = titles.map((_, panel) => makeChart(panel));
/** The horizontal scale, which all charts share. */
let across = null;
const isInView = (time) => Math.abs(across.share(time) - 0.5) <= 0.5;

function lineOf(run, panel) {
  const rows = run.knownRows[panel];
  const y = rows.map((row) => asDrawn(run.values[panel][row], panel));
  return { run, x: rows.map((row) => run[clock()][row]), y: y.map((v) => (Number.isFinite(v) ? v : null)) };
}

/** A zero on a log axis lies on its lower edge. Pixels would overflow for a value far outside. */
function placed(value, scale) {
  if (value === null) return null;
  if (scale.options.type === "log") return value > 0 ? value : scale.at(0);
  return clamped(value, scale.at(-1000), scale.at(1000));
}

function curve({ run, x, y }, scale) {
  const color = seriesColour(run.index);
  const inView = [...x.keys()].filter((k) => isInView(x[k]));
  const isAlone = (k) => y[k] !== null && (y[k - 1] ?? y[k + 1] ?? null) === null;
  const dots = inView.length <= MOST_DOTS ? inView : inView.filter(isAlone);
  const drawn = y.map((value) => placed(value, scale));
  const line = { color, width: 1.7, dash: isDashed(run) ? "dash" : "solid" };
  return [
    { meta: "curve", x, y: drawn, mode: "lines", line },
    { meta: "dots", x: dots.map((k) => x[k]), y: dots.map((k) => drawn[k]), mode: "markers", marker: { color, size: 5 } },
  ];
}

/** Changes of stage and the ending. One that is off the chart stands at its edge. */
function marks({ run, x, y }, scale, isLabelled) {
  const end = FAILURES.includes(run.reason) ? "x" : SUCCESSES.includes(run.reason) ? "circle" : "square";
  const all = [
    ...run.changes.map(({ step, name }) => ({ step, symbol: "diamond-open", text: name.split(":")[0] })),
    ...(run.reason ? [{ step: run.step.at(-1), symbol: end, text: "" }] : []),
  ];
  const times = all.map(({ step }) => run[clock()][rowAt(run.step, step)]);
  const heightAt = (time) => {
    const value = placed(y.findLast((v, k) => v !== null && x[k] <= time) ?? null, scale);
    return value === null ? null : clamped(value, scale.at(0.04), scale.at(0.96));
  };
  const color = seriesColour(run.index);
  return {
    ...{ meta: "marks", x: times, y: times.map(heightAt), mode: "markers+text" },
    ...{ text: all.map(({ text }) => (isLabelled ? text : "")), textfont: { color } },
    textposition: times.map((time) => (scale.share(heightAt(time)) > 0.8 ? "bottom right" : "top right")),
    marker: { color, size: 9, symbol: all.map(({ symbol }) => symbol) },
  };
}

/** Steps and evaluations are whole numbers. */
function clockAxis() {
  const isFew = clock() !== "time" && !isLogClock() && across.at(1) - across.at(0) < 8;
  return axis({
    ...across.options,
    ...(isFew ? { dtick: 1 } : {}),
    ...{ exponentformat: clock() === "time" ? "SI" : "none", separatethousands: true, tickangle: 0 },
    nticks: innerWidth < 600 ? 5 : 8,
    title: { text: byId("clock").selectedOptions[0].text, standoff: 2, font: { size: 12 } },
  });
}

function drawChart({ panel, caption, canvas }) {
  const lines = shownRuns().map((run) => lineOf(run, panel));
  const scale = valueScale(lines, panel);
  const leaving = lines.filter((line) => valuesInView(line).some((v) => scale.share(v) > 1)).length;
  const remark = leaving ? `${counted(leaving, "diverging run")} cut off` : "";
  caption.replaceChildren(
    element("strong", {}, isLowered(panel) ? `loss above ${spelled(DATA.floor, 9)}` : titles[panel]),
    element("span", { className: "muted" }, remark),
  );
  const data = lines.flatMap((line) => [...curve(line, scale), marks(line, scale, panel === LOSS)]);
  const layout = {
    height: panel === LOSS ? 270 : panel === RATE ? 130 : 190,
    margin: { ...MARGIN, autoexpand: false },
    xaxis: clockAxis(),
    yaxis: axis({ ...scale.options, minorloglabels: "complete", nticks: panel === RATE ? 4 : 6 }),
  };
  draw(canvas.id, data.filter(({ x }) => x.length), layout, { staticPlot: true });
}

function drawCharts() {
  across = clockScale();
  charts.forEach(drawChart);
}

/** Playing moves a veil over charts that are drawn once, so a frame costs the same for any run. */
function veilAfter(now) {
  const share = now < clockSpan().end ? clamped(across.share(now), 0, 1.01) : 1.01;
  for (const { veil } of charts) veil.style.transform = `translateX(${100 * share}%)`;
}
