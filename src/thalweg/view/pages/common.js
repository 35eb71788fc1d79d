const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const onThemeChange = (redraw) =>
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

/** Children that are strings become text, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamped = (value, low, high) => Math.min(Math.max(value, low), high);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const seriesColours = () => themed("--series").split(",");
const seriesColour = (i) => seriesColours()[i % seriesColours().length].trim();

function swatch(i) {
  const made = element("span", { className: "swatch" });
  made.style.color = seriesColour(i);
  return made;
}

function spelled(number, digits = 4) {
  if (number === null || Number.isNaN(number)) return "–";
  const size = Math.abs(number);
  const isPlain = size === 0 || (size >= 1e-4 && size < 10 ** Math.max(digits, 6));
  const text = isPlain
    ? String(Number(number.toPrecision(digits)))
    : number.toExponential(Math.min(digits, 6) - 1).replace(/\.?0*e\+?/, "e");
  return text.replaceAll("-", "−");
}

function axis(options) {
  const line = themed("--line");
  return { gridcolor: line, linecolor: line, zeroline: false, exponentformat: "e", ...options };
}

function draw(id, data, layout, config = {}) {
  const look = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, color: themed("--muted"), size: 12 },
    hoverlabel: { bgcolor: themed("--card"), font: { color: themed("--ink") }, namelength: 40 },
    showlegend: false,
  };
  byId(id).style.height = `${layout.height}px`;
  return Plotly.react(id, data, { ...look, ...layout }, { displayModeBar: false, responsive: true, ...config });
}
