// The runs, and what each has at a moment. A value is a number, null for none, or words.

const { runs, titles } = DATA;
const [LOSS, RATE, FIRST_RECORDED] = [0, 1, 3];
const SUCCESSES = ["converged", "target", "precision"];
const FAILURES = ["non_finite", "stalled"];

/** The last row at or before a time, or else the first. */
function rowAt(times, now) {
  let [low, high] = [0, times.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (times[middle] <= now) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** Whether its loss ends far above its start, or is vastly so on the way. */
function diverges(run) {
  const losses = run.values[LOSS].filter(Number.isFinite);
  const scale = Math.max(Math.abs(losses[0]), losses[0] - DATA.floor);
  return losses.at(-1) - losses[0] > scale || losses.some((loss) => loss - losses[0] > 1e9 * scale);
}

for (const [index, run] of runs.entries()) {
  const rowsWithValues = (values) => (values ?? []).flatMap((v, row) => (v === null ? [] : row));
  Object.assign(run, { index, isShown: true, diverges: diverges(run) });
  run.knownRows = run.values.map(rowsWithValues);
}

const shownRuns = () => runs.filter((run) => run.isShown);
const isDashed = (run) => run.index >= seriesColours().length;
const grouped = (count) => count.toLocaleString("en");

function swatchOf(run) {
  const made = swatch(run.index);
  made.classList.toggle("dashed", isDashed(run));
  return made;
}

/** The names of a sweep differ at their ends, so a long one loses its middle. */
function nameOf({ name }) {
  const [end] = /[ _/].{1,9}$/su.exec(name) ?? /.{0,9}$/su.exec(name);
  const parts = [name.slice(0, name.length - end.length), end];
  return element("span", { className: "name" }, ...parts.map((part) => element("span", {}, part)));
}

/** With more digits, where rounding would pass a number off as a round one. */
function faithful(value, digits) {
  if (typeof value !== "number") return value ?? "–";
  const rounded = (count) => Number(value.toPrecision(count));
  while (digits < 12 && rounded(digits) === rounded(1) && rounded(digits) !== rounded(12)) digits += 1;
  return spelled(value, digits);
}

/** The latest value up to a row, and its step if that is an earlier one. */
function reading(run, panel, row) {
  const known = run.knownRows[panel];
  const at = known[rowAt(known, row)];
  if (!(at <= row)) return { value: null };
  return { value: run.values[panel][at], since: at < row ? run.step[at] : undefined };
}

function readingNodes({ value, since }, digits) {
  const age = since === undefined ? [] : [element("small", {}, `at step ${grouped(since)}`)];
  return [faithful(value, digits), ...age];
}

/** For sorting: what is no number comes last. */
const rank = (value) => (Number.isFinite(value) ? value : Number.MAX_VALUE);
