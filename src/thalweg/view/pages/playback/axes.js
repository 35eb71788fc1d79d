// What the charts show: the controls' choices, the zoom, and the ranges that follow from them.

const CLOCK_NAMES = { step: "step", nfev: "evaluation", time: "second" };

/** In the clock's units, or null for the whole. */
let zoom = null;

const clock = () => byId("clock").value;
const isLogClock = () => byId("log-clock").checked;
const isLowered = (panel) => panel === LOSS && byId("lowered").checked;
const asDrawn = (value, panel) => (Number.isFinite(value) && isLowered(panel) ? value - DATA.floor : value);
const moment = (now) => `${CLOCK_NAMES[clock()]} ${clock() === "time" ? spelled(now, 3) : grouped(now)}`;

/** An axis from `low` to `high`. Plotly gives the range of a log axis in decades. */
function makeScale(low, high, isLog, padding = 0) {
  const [forward, back] = isLog ? [Math.log10, (v) => 10 ** v] : [(v) => v, (v) => v];
  const most = isLog ? 308 : 1e300;
  const [a, b] = [low, high].map((end) => clamped(forward(end), -most, most));
  const isFlat = b - a <= 1e-13 * Math.abs(b);
  const margin = isFlat ? (isLog ? 0.3 : Math.abs(b) / 2 || 1) : (b - a) * padding;
  const [from, to] = [a - margin, Math.min(b + margin, most)];
  return {
    options: { type: isLog ? "log" : "linear", range: [from, to] },
    share: (value) => (forward(value) - from) / (to - from),
    at: (share) => back(from + share * (to - from)),
  };
}

/** The first and last time of the runs that are shown. */
function clockSpan() {
  const times = (shownRuns().length ? shownRuns() : runs).map((run) => run[clock()]);
  const firstPositive = Math.min(...times.map((each) => each.find((t) => t > 0) ?? Infinity));
  const [start, end] = [Math.min(...times.map((t) => t[0])), Math.max(...times.map((t) => t.at(-1)))];
  return { start, end, firstPositive: firstPositive < Infinity ? firstPositive : 1 };
}

function clockScale() {
  const { start, end, firstPositive } = clockSpan();
  const [from, to] = zoom ?? [start, end > start ? end : start + 1];
  const low = isLogClock() ? Math.max(from, firstPositive) : from;
  return makeScale(low, Math.max(low, to), isLogClock(), zoom ? 0 : 0.012);
}

/** The finite values of a line in view. If it only passes through, those on either side. */
function valuesInView({ x, y }) {
  const [from, to] = zoom ?? [-Infinity, Infinity];
  const inside = y.filter((_, k) => from <= x[k] && x[k] <= to);
  const passes = inside.length < 2 && x[0] < to && x.at(-1) > from;
  return (passes ? y.slice(rowAt(x, from), rowAt(x, to) + 2) : inside).filter(Number.isFinite);
}

/** It fits what is in view. Runs that diverge are left out, unless there is nothing else. */
function valueScale(lines, panel) {
  const sound = lines.filter(({ run }) => panel === RATE || !run.diverges).flatMap(valuesInView);
  const values = sound.length ? sound : lines.flatMap(valuesInView);
  const isLog = byId("log-values").checked && values.every((v) => v >= 0) && values.some((v) => v > 0);
  const fitted = isLog ? values.filter((v) => v > 0) : values;
  if (!fitted.length) return makeScale(0, 1, false);
  const [low, high] = [Math.min, Math.max].map((pick) => fitted.reduce((a, b) => pick(a, b)));
  return makeScale(low, high, isLog, 0.08);
}
