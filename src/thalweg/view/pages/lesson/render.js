// The page, from the progress.

const [HINT_AFTER, SOLUTION_AFTER, RUNS_DRAWN] = [3, 5, 6];

function note(target, text, tone = "") {
  Object.assign(target, { textContent: text, className: tone });
}

const pair = (values) => `(${values.map((value) => spelled(value)).join(", ")})`;
const tableRow = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
const keyed = (i, text) => element("span", {}, swatch(i), text);

function scoreOf({ steps, diverges, rebound }) {
  if (steps < Infinity) return rebound ? `${steps}, flew through` : `${steps}`;
  return diverges ? "diverged" : `more than ${BUDGET}`;
}

function reboundOf({ rebound }) {
  if (!rebound) return "";
  return ` It flew through, and did not stay: at step ${rebound.step} the loss is ${spelled(rebound.loss, 2)}.`;
}

function outcomeOf(result) {
  if (result.steps < Infinity) return `${counted(result.steps, "step")}.${reboundOf(result)}`;
  return result.diverges ? "it diverged, with each step overshooting more." : `more than ${BUDGET} steps.`;
}

function renderStepping() {
  const { stepped } = progress;
  const [fast, plain] = [MOMENTUM, { rule: "descent", rate: 0.1 }].map((each) => run(each, stepped));
  const rows = fast.map(({ v, w, loss }, k) => {
    const losses = [loss, plain[k].loss, loss - plain[k].loss];
    return tableRow(`${k}`, pair(v), pair(w), ...losses.map((value) => spelled(value)));
  });
  byId("stepping-rows").replaceChildren(...rows);
  byId("forward").setAttribute("aria-disabled", stepped === STEPPED);
  byId("back").setAttribute("aria-disabled", stepped === 0);
  const gap = fast.at(-1).loss - plain.at(-1).loss;
  const leader = gap === 0 ? "They are level." : `${gap < 0 ? "Momentum" : "Descent"} is ahead.`;
  byId("stepping-note").textContent = `Step ${stepped} of ${STEPPED}. ${leader}`;
  const paths = [fast, plain].map((points, i) => ({ i, points, name: ["Momentum", "Descent"][i] }));
  byId("stepping-key").replaceChildren(...paths.map(({ i, name }) => keyed(i, name)));
  drawPaths("stepping-chart", paths);
}

function renderQuestions() {
  progress.answers.forEach(({ typed, attempts, isRight, isChecked }, i) => {
    const [input, feedback] = [byId(`answer-${i}`), byId(`feedback-${i}`)];
    const { number, complaint } = readNumber(typed);
    input.value = typed;
    input.readOnly = isRight;
    const tried = counted(attempts, "attempt");
    if (isRight) note(feedback, `Right, in ${tried}.`, "good");
    else if (!isChecked) note(feedback, attempts ? `${tried} so far.` : "", "muted");
    else note(feedback, complaint ?? `Not yet, after ${tried}. ${pointerFor(QUESTIONS[i], number)}`, "bad");
  });
  byId("puzzle").hidden = !progress.answers.slice(3).every((answer) => answer.isRight);
}

function renderLock(name, label, runsNeeded) {
  const button = byId(`${name}-button`);
  const isShown = progress.revealed.includes(name);
  const needed = counted(runsNeeded, runsNeeded > 1 ? "different run" : "run");
  button.disabled = differentRuns().length < runsNeeded;
  button.textContent = button.disabled ? `${label}, after ${needed}` : label;
  button.setAttribute("aria-expanded", isShown);
  byId(name).hidden = !isShown;
}

function renderRace() {
  const results = differentRuns().map((choice, i) => ({ i, name: described(choice), ...race(choice) }));
  const shown = results.slice(-RUNS_DRAWN);
  const rows = results.map((r) => tableRow(shown.includes(r) ? keyed(r.i, r.name) : r.name, scoreOf(r)));
  byId("race-rows").replaceChildren(...rows.reverse());
  byId("races").hidden = !results.length;
  renderLock("hint", "A hint", HINT_AFTER);
  renderLock("solution", "An answer", SOLUTION_AFTER);
  if (!results.length) return;
  drawLosses("race-losses", shown);
  drawPaths("race-paths", results.slice(-1));
}

function renderVerdict() {
  const { guess, answers, runs } = progress;
  const [truth, right] = [race(MOMENTUM).steps, answers.filter((answer) => answer.isRight).length];
  const judgement =
    Math.abs(guess - truth) <= 0.2 * truth
      ? "You saw it coming."
      : guess < truth
        ? "You were too hopeful: more memory is not always more speed."
        : "It is slow, but not as slow as you feared.";
  byId("against-guess").textContent =
    `You guessed ${counted(guess, "step")}, and momentum takes ${truth}. ${judgement}`;
  renderLock("verdict", "The verdict on your guess", 1);

  const results = runs.filter(({ rule }) => rule !== "adam").map(race);
  const [best] = results.filter(({ steps }) => steps < Infinity).sort((a, b) => a.steps - b.steps);
  const attempts = answers.reduce((sum, answer) => sum + answer.attempts, 0);
  const tick = (id, isDone, text) => note(byId(id), `${isDone ? "✓" : "○"} ${text}`, isDone ? "good" : "");
  const [isSolved, isFast] = [right === answers.length, best?.steps <= PAR];
  tick("sums-done", isSolved, `${right} of ${answers.length} computations, in ${counted(attempts, "attempt")}`);
  const soFar = best ? `: your best is ${best.steps}.${reboundOf(best)}` : "";
  tick("race-done", isFast, `A run of descent or momentum in ${PAR} steps or fewer${soFar}`);
  byId("outcome").textContent = isSolved && isFast ? "You have passed." : "To pass";
}

const BETAS = { descent: [], momentum: ["beta"], adam: ["beta", "beta2"] };

function showFields() {
  const rule = byId("rule").value;
  for (const id of BETAS.adam) byId(`${id}-field`).hidden = !BETAS[rule].includes(id);
  byId("beta-name").textContent = rule === "adam" ? "β₁" : "β";
}

/** The lesson has been started again, in this tab or another. */
function clearForms() {
  for (const form of document.forms) form.reset();
  for (const id of ["guess-note", "race-note"]) note(byId(id), "");
}

function render() {
  const isCommitted = progress.guess !== null;
  byId("rest").hidden = !isCommitted;
  if (!isCommitted && byId("guess").readOnly) clearForms();
  showFields();
  byId("guess").readOnly = byId("commit").disabled = isCommitted;
  byId("takeaway").value = progress.takeaway;
  if (!isCommitted) return;
  byId("guess").value = progress.guess;
  note(byId("guess-note"), "Your guess is in. The verdict comes in part 5.");
  renderStepping();
  renderQuestions();
  renderRace();
  renderVerdict();
}
