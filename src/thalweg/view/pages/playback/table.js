// The table of runs, which is also the legend, and each run's story beneath it.

const MOST_STORIES_OPEN = 3;
const ENDINGS = {
  converged: "converged",
  target: "reached its target",
  precision: "limit of precision",
  stalled: "stalled",
  max_steps: "out of steps",
  max_evals: "out of evaluations",
  max_time: "out of time",
  non_finite: "not finite",
  stopped: "stopped",
};

function endingOf({ reason, diverges }) {
  const hasFailed = FAILURES.includes(reason);
  const words = [ENDINGS[reason] ?? (reason || "no ending recorded"), ...(diverges ? ["diverged"] : [])];
  const className = hasFailed || diverges ? "bad" : SUCCESSES.includes(reason) ? "good" : "";
  return element("small", { className }, `${hasFailed ? "✕ " : ""}${words.join(", ")}`);
}

/** `choose` is given the runs to show. */
function makeRow(run, choose) {
  const tick = element("input", { type: "checkbox", autocomplete: "off", ariaLabel: `Show ${run.name}` });
  const title = [run.name, run.method, run.message].filter(Boolean).join("\n");
  const button = element("button", { title }, nameOf(run), endingOf(run));
  tick.onchange = () => choose(runs.filter((each) => (each === run ? tick.checked : each.isShown)));
  button.onclick = () => choose(run.isShown && shownRuns().length === 1 ? runs : [run]);
  const label = element("td", {}, element("div", { className: "run" }, tick, swatchOf(run), button));
  const cells = Array.from({ length: 5 }, () => element("td"));
  return { run, tick, cells, line: element("tr", {}, label, ...cells) };
}

function storyOf(run) {
  const last = `step ${grouped(run.step.at(-1))}`;
  const lines = [
    run.method,
    ...run.changes.map(({ step, name }) => `From step ${grouped(step)}, ${name}`),
    run.reason ? `Ended at ${last}: ${run.message}` : `The trace stops at ${last}, and does not say why.`,
  ];
  const details = lines.filter(Boolean).map((line) => element("dd", {}, line));
  return [element("dt", {}, swatchOf(run), run.name), ...details];
}

function showChoice(rows) {
  const shown = shownRuns();
  for (const { run, tick, line } of rows) {
    tick.checked = run.isShown;
    line.classList.toggle("unticked", !run.isShown);
  }
  byId("show-all").checked = shown.length === runs.length;
  byId("show-all").indeterminate = shown.length > 0 && shown.length < runs.length;
  byId("stories").replaceChildren(...shown.flatMap(storyOf));
}

/** Where they would push the charts down, the stories wait to be asked for. */
function openStoriesIfFew() {
  const isBeside = getComputedStyle(document.querySelector("aside")).position === "sticky";
  byId("about").open = isBeside && shownRuns().length <= MOST_STORIES_OPEN;
}

function fillTable(rows, now) {
  const losses = new Map();
  for (const { run, cells, line } of rows) {
    const row = rowAt(run[clock()], now);
    const contents = [
      [faithful(run.values[LOSS][row], Math.abs(run.values[LOSS][row]) < 1 ? 6 : 9)],
      [grouped(run.step[row])],
      [grouped(run.nfev[row])],
      [spelled(run.time[row], 3)],
      readingNodes(reading(run, Number(byId("quantity").value), row), 5),
    ];
    cells.forEach((cell, k) => cell.replaceChildren(...contents[k]));
    losses.set(line, rank(run.values[LOSS][row]));
  }
  const sorted = [...losses.keys()].sort((a, b) => losses.get(a) - losses.get(b));
  if (sorted.every((line, k) => line === byId("runs").children[k])) return;
  const focused = document.activeElement;
  byId("runs").replaceChildren(...sorted);
  focused.focus({ preventScroll: true });
}
