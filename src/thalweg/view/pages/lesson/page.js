// What the learner does.

/** A handler that changes the progress, which is then kept and shown. */
const changing = (change) => (event) => {
  event.preventDefault();
  amend(change);
  render();
};

byId("guess-form").onsubmit = changing(() => {
  if (progress.guess !== null) return;
  const { number, complaint, isAmbiguous } = readNumber(byId("guess").value);
  if (Number.isSafeInteger(number) && number > 0) progress.guess = number;
  else note(byId("guess-note"), isAmbiguous ? complaint : "Give a whole number of steps.", "bad");
});
byId("forward").onclick = changing(() => (progress.stepped = Math.min(progress.stepped + 1, STEPPED)));
byId("back").onclick = changing(() => (progress.stepped = Math.max(progress.stepped - 1, 0)));

QUESTIONS.forEach((question, i) => {
  const input = element("input", { id: `answer-${i}`, type: "text", autocomplete: "off" });
  const form = element(
    "form",
    { className: "card" },
    element("label", { htmlFor: input.id }, question.ask),
    element("div", { className: "row" }, input, element("button", {}, "Check")),
    element("p", { id: `feedback-${i}`, role: "status" }),
  );
  const takeTyping = () => {
    const own = progress.answers[i];
    if (!own.isRight && own.typed !== input.value) Object.assign(own, { typed: input.value, isChecked: false });
  };
  input.oninput = () => amend(takeTyping);
  form.onsubmit = changing(() => {
    takeTyping();
    const [own, { number }] = [progress.answers[i], readNumber(input.value)];
    if (own.isRight || own.isChecked) return;
    own.isChecked = true;
    if (Number.isNaN(number)) return;
    own.attempts += 1;
    own.isRight = isRightAnswer(question, number);
  });
  byId(`${question.part}-questions`).append(form);
});

/** The settings in the form, or a complaint about them. */
function readRaceForm() {
  const choice = { rule: byId("rule").value };
  for (const id of ["rate", ...BETAS[choice.rule]]) {
    const { number, complaint, isAmbiguous } = readNumber(byId(id).value);
    if (isAmbiguous) return { complaint };
    choice[id] = number;
  }
  if (!(choice.rate > 0)) return { complaint: "The rate must be a number above 0." };
  if (!BETAS[choice.rule].every((id) => choice[id] >= 0 && choice[id] < 1))
    return { complaint: "Each β must be at least 0 and less than 1." };
  return { choice };
}

byId("rule").onchange = showFields;
byId("race-form").onsubmit = changing(() => {
  const { choice, complaint } = readRaceForm();
  if (complaint) return note(byId("race-note"), complaint, "bad");
  const others = progress.runs.filter((other) => identity(other) !== identity(choice));
  const again = others.length < progress.runs.length ? " You have made this run before, and it counts once." : "";
  progress.runs = [...others, choice];
  const result = race(choice);
  note(byId("race-note"), `${described(choice)}: ${outcomeOf(result)}${again}`, result.steps <= PAR ? "good" : "");
});

for (const name of ["hint", "solution", "verdict"]) {
  byId(`${name}-button`).onclick = changing(() => {
    const others = progress.revealed.filter((other) => other !== name);
    progress.revealed = byId(name).hidden ? [...others, name] : others;
  });
}
byId("takeaway").oninput = () => amend(() => (progress.takeaway = byId("takeaway").value));
byId("restart").onclick = () => {
  if (!confirm("Erase your guess, answers, runs and takeaway?")) return;
  amend(() => (progress = fresh()));
  render();
  byId("guess").focus();
};

function catchUp() {
  recall();
  render();
}

let drawnWidth = null;
const shortMemory = { rule: "momentum", rate: 0.13, beta: 0.3 };
byId("solution").textContent = `${described(shortMemory)} takes ${race(shortMemory).steps} steps. Run it.`;
byId("descent-steps").textContent = race({ rule: "descent", rate: 0.2 }).steps;
onThemeChange(render);
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width !== drawnWidth) requestAnimationFrame(render);
  drawnWidth = contentRect.width;
}).observe(document.querySelector("h1"));
// Another tab may have worked meanwhile, and Back may have put old choices in the form.
for (const name of ["storage", "pageshow"]) addEventListener(name, catchUp);
document.addEventListener("visibilitychange", catchUp);
recall();
tryStorage();
render();
