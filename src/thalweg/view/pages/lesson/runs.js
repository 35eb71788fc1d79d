// The mathematics. `RULES` and `surface` are generated from the Python library.

const GOAL = 0.01;
const [STEPPED, BUDGET, PAR] = [8, 60, 8];
const MOMENTUM = { rule: "momentum", rate: 0.1, beta: 0.9 };
const CURVATURE_ACROSS = surface([0, 1])[2] - surface([0, 0])[2];

function stepOne({ rule, rate, beta, beta2 }, state, gradient) {
  const chosen = { lr: rate, momentum: beta, "betas[0]": beta, "betas[1]": beta2 };
  const { start, settings, step } = RULES[rule];
  return step({ ...start, ...state, ".g": gradient }, { ...settings, ...chosen });
}

/** The start and each step after it. A run whose loss overflows ends there. */
function run(choice, steps, states = [{ ".x": 0, v: 0 }, { ".x": 0, v: 0 }]) {
  const points = [];
  while (points.length <= steps) {
    const w = states.map((state) => state[".x"]);
    const [loss, ...gradient] = surface(w);
    if (!Number.isFinite(loss)) break;
    points.push({ w, loss, v: states.map((state) => state.v) });
    states = states.map((state, i) => stepOne(choice, state, gradient[i]));
  }
  return points;
}

/** Whether each swing is wider than the last, however slightly. Adam's steps do not grow with the slope. */
function isUnstable({ rule, rate, beta = 0 }) {
  return rule !== "adam" && rate * CURVATURE_ACROSS > 2 * (1 + beta) * (1 + 1e-12);
}

/** The first touch of the goal counts. `rebound` is the highest point after it, if above the goal. */
function race(choice) {
  const points = run(choice, BUDGET);
  const steps = points.findIndex((point) => point.loss <= GOAL);
  const diverges = isUnstable(choice) || points.length <= BUDGET;
  if (steps < 0) return { points, steps: Infinity, diverges };
  const later = points.map(({ loss }, step) => ({ loss, step })).slice(steps);
  const highest = later.reduce((a, b) => (b.loss > a.loss ? b : a));
  return { points, steps, diverges, rebound: highest.loss > GOAL ? highest : undefined };
}

/** Momentum with no memory is plain descent. */
const identity = ({ rule, rate, beta = 0, beta2 }) => [rule === "adam", rate, beta, beta2].join();

function described({ rule, rate, beta, beta2 }) {
  const [a, b, c] = [rate, beta, beta2].map((value) => spelled(value ?? null, 6));
  if (rule === "descent") return `Descent, rate ${a}`;
  return rule === "adam" ? `Adam, rate ${a}, β ${b} and ${c}` : `Momentum, rate ${a}, β ${b}`;
}
