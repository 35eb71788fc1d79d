// Numbers as people type them.

const DECIMAL = String.raw`(?:\d+\.?\d*|\.\d+)`;
const SCALED = new RegExp(String.raw`^([+-]?)(?:(${DECIMAL})(?:e([+-]?\d+))?|(?:(${DECIMAL})\*)?10\^([+-]?\d+))$`);
const THOUSANDS = /(?<![\d.,])[1-9]\d{0,2},\d{3}(?![\d.,e*])/;

function tidied(typed) {
  return typed
    .replace(/\^?([⁺⁻]?[⁰¹²³⁴-⁹]+)/g, "^$1")
    .normalize("NFKC")
    .toLowerCase()
    .replace(/\s/g, "")
    .replace(/[\u2010-\u2015\u2212]/g, "-")
    .replace("**", "^")
    .replace(/[x×·]/g, "*")
    .replace(/\^\(([^()]*)\)/g, "^$1");
}

function scaledNumber(text) {
  const match = SCALED.exec(text.replace(",", "."));
  if (!match) return NaN;
  const [, sign, digits, exponent, factor, power] = match;
  return Number(`${sign}${digits ?? factor ?? 1}e${exponent ?? power ?? 0}`);
}

/** A number or a fraction, with a decimal point or comma, any dash, and e−3 or ×10^−3. If it is
 * not one, the number is NaN and the `complaint` says why. */
function readNumber(typed) {
  const text = tidied(typed);
  const [unclear] = THOUSANDS.exec(text) ?? [];
  if (unclear) {
    const [whole, decimal] = ["", "."].map((mark) => Number(unclear.replace(",", mark)));
    return { number: NaN, isAmbiguous: true, complaint: `${unclear} is ambiguous. Write ${whole} or ${decimal}.` };
  }
  const [above, below = 1, ...more] = text.split("/").map(scaledNumber);
  if (Number.isFinite(above / below) && !more.length) return { number: above / below };
  return { number: NaN, complaint: "That is not a number. Write one like −0.25, 1/4 or 3e−4." };
}
