// The six computations, and the answers that the usual mistakes give.

function ofMomentum(ask, answer, hint, mistakes) {
  return { ask, answer, hint, mistakes, within: 1e-4, part: "momentum" };
}

function ofAdam(g, hint, ownMistakes = []) {
  const choice = { rule: "adam", rate: 0.001, beta: 0.9, beta2: 0.999 };
  const { rate, beta, beta2 } = choice;
  const epsilon = RULES.adam.settings.eps;
  const change = (mean, square) => (-rate * mean) / (Math.sqrt(square) + epsilon);
  const [m, s] = [(1 - beta) * g, (1 - beta2) * g * g];
  const mistakes = [
    ...ownMistakes,
    [-rate * g, "That is plain descent's step. Adam also divides by √S + ε."],
    [change(m, s), "You used m and s. Divide them first, to get M and S."],
    [change(m, g * g), "You used m. Divide it by 1 − β₁ first, to get M."],
    [change(g, s), "You used s. Divide it by 1 − β₂ first, to get S."],
    [change(g, g ** 4), "Take the square root of S before you divide by it."],
    [change(g, g * g) / rate, "Multiply by the rate."],
  ];
  const ask = `The gradient is ${spelled(g)}. What is the change?`;
  return { ask, answer: stepOne(choice, { ".x": 0 }, g)[".x"], hint, mistakes, within: 1e-8, part: "adam" };
}

const midRun = run(MOMENTUM, 1, [{ ".x": 1, v: -2 }, { ".x": 0, v: 1 }])[1];
const QUESTIONS = [
  ofMomentum("What is the new v₁?", midRun.v[0], "Find g₁ at w₁ = 1, and add β times the old v₁.", [
    [-4, "That is g₁ alone. Add β times the old v₁."],
    [-1.8, "That is β times the old v₁ alone. Add g₁."],
    [-6, "The old v₁ fades: multiply it by β."],
    [-5.6, "β multiplies the old v₁, and not the gradient."],
    [-2.2, "Add the whole of g₁, with no factor 1 − β, and keep the old v₁'s minus sign."],
    [2.2, "Check the sign of g₁: w₁ − 3 is negative here."],
    [-3.8, "g₁ is twice w₁ − 3."],
    [-7.8, "That has the gradient at w₁ = 0. Here w₁ is 1."],
  ]),
  ofMomentum("What is the new w₁?", midRun.w[0], "Step with the new v₁, and mind the two minus signs.", [
    [0.42, "Check the sign of the step: you subtract rate · v₁, and v₁ is negative."],
    [0.58, "That is the change. Add it to the old w₁."],
    [1.2, "You stepped with the old v₁. Use the new one."],
    [1.4, "You stepped with g₁, as plain descent does. Use the new v₁."],
    [6.8, "Multiply v₁ by the rate."],
  ]),
  ofMomentum("What is the new w₂?", midRun.w[1], "First g₂ at w₂ = 0, then the new v₂, and then the step.", [
    [8.9, "That is the new v₂. Now step with it."],
    [-8.9, "Multiply v₂ by the rate."],
    [-0.1, "You stepped with the old v₂. Use the new one."],
    [-0.8, "You stepped with g₂, as plain descent does. Use the new v₂."],
    [-0.9, "The old v₂ fades: multiply it by β."],
    [-0.29, "g₂ is 8 (w₂ + 1), and not 2 (w₂ + 1)."],
    [-0.49, "g₂ is 8 (w₂ + 1), and not 4 (w₂ + 1)."],
  ]),
  ofAdam(100, "With t = 1, the factor 1 − β₁ in m is divided out again. So is 1 − β₂ in s."),
  ofAdam(-0.01, "M is g and √S is |g|. Which way is downhill?"),
  ofAdam(1e-8, "This time ε is as large as √S.", [
    [-0.001, "You left out ε, which this time is as large as √S."],
    [-1e-7, "ε is added after the square root, and not under it."],
  ]),
];

const isRightAnswer = ({ answer, within }, number) => Math.abs(number - answer) <= within * (1 + 1e-9);

/** What most likely led to a wrong number, or else the question's hint. */
function pointerFor({ answer, hint, mistakes }, number) {
  const isNear = (value) => Math.abs(number - value) <= 0.005 * Math.abs(value);
  if (isNear(-answer)) return "The size is right, but check the sign.";
  const [, known] = mistakes.find(([value]) => isNear(value)) ?? [];
  if (known) return known;
  if (Math.abs(number / answer - 1) < 0.02) return "That is close. Keep more digits.";
  const decades = Math.round(Math.log10(number / answer));
  return number && isNear(answer * 10 ** decades) ? "The digits are right, but check the power of ten." : hint;
}
