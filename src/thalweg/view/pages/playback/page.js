// What the user does.

let tableRows = [];

function redraw() {
  stopPointing();
  byId("zoom-out").disabled = zoom === null;
  showChoice(tableRows);
  drawCharts();
  showPosition();
}

function zoomTo(span) {
  pause();
  zoom = span;
  redraw();
}

function choose(chosen) {
  for (const run of runs) run.isShown = chosen.includes(run);
  openStoriesIfFew();
  redraw();
}

/** The rows hold colours, which depend on the theme. */
function start() {
  tableRows = runs.map((run) => makeRow(run, choose));
  redraw();
}

byId("quantity").append(...titles.map((title, panel) => new Option(title, panel)).slice(RATE));
byId("quantity").value = titles.length > FIRST_RECORDED ? FIRST_RECORDED : RATE;
byId("lowered").checked = DATA.isLowered;
byId("thinned").hidden = !runs.some((run) => run.isThinned);

byId("clock").onchange = () => {
  position = Infinity;
  zoomTo(null);
};
for (const id of ["log-values", "log-clock", "lowered"]) byId(id).onchange = redraw;
byId("quantity").onchange = showPosition;
byId("show-all").onchange = ({ target }) => choose(target.checked ? runs : []);
byId("zoom-out").onclick = () => zoomTo(null);
byId("earlier").onclick = () => stepBy(-1);
byId("later").onclick = () => stepBy(1);
playButton.onclick = togglePlaying;
slider.oninput = () => moveTo(slider.valueAsNumber);
for (const chart of charts) followPointer(chart, zoomTo);
document.onscroll = stopPointing;
document.onpointerdown = ({ target }) => target.matches(".area") || stopPointing();

document.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (direction && !event.target.matches(".scroll")) stepBy(direction);
  else if (event.key === " " && [document.body, slider].includes(event.target)) togglePlaying();
  else return;
  event.preventDefault();
};

openStoriesIfFew();
onThemeChange(start);
// A browser may put back what the controls held, up to this event.
addEventListener("pageshow", start);
