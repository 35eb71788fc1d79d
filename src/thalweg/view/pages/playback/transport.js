// The position in the runs, and the ways to move it.

const PLAYING_SECONDS = 12;
const [slider, playButton] = [byId("slider"), byId("play")];

/** In the clock's units. It has fractions while playing, and is infinite to stay at the end. */
let position = Infinity;
let frame = null;

function present() {
  const { start, end } = clockSpan();
  return clamped(clock() === "time" ? position : Math.floor(position), start, end);
}

function showPosition() {
  const [{ start, end }, now] = [clockSpan(), present()];
  Object.assign(slider, { min: start, max: end, step: clock() === "time" ? "any" : 1, value: now });
  byId("position").value = slider.ariaValueText = moment(now);
  fillTable(tableRows, now);
  veilAfter(now);
}

function pause() {
  cancelAnimationFrame(frame);
  frame = null;
  playButton.textContent = "Play";
}

function play() {
  const { start, end } = clockSpan();
  const [from, to] = zoom ? zoom.map((time) => clamped(time, start, end)) : [start, end];
  position = from <= present() && present() < to ? present() : from;
  playButton.textContent = "Pause";
  let before = performance.now();
  frame = requestAnimationFrame(function advance(now) {
    const share = Math.max(across.share(position), 0) + Math.max(now - before, 0) / 1000 / PLAYING_SECONDS;
    [before, position] = [now, Math.min(across.at(share), to)];
    showPosition();
    if (position < to) frame = requestAnimationFrame(advance);
    else pause();
  });
}

const togglePlaying = () => (frame === null ? play() : pause());

function moveTo(time) {
  pause();
  position = time < clockSpan().end ? time : Infinity;
  showPosition();
}

/** By 1 or −1. On another clock than steps, to the nearest moment at which some run takes one. */
function stepBy(direction) {
  const now = present();
  if (clock() === "step") return moveTo(now + direction);
  const times = shownRuns().map((run) => run[clock()]);
  if (direction > 0) moveTo(Math.min(...times.map((each) => each.find((t) => t > now) ?? Infinity)));
  else moveTo(Math.max(...times.map((each) => each.findLast((t) => t < now) ?? 0), 0));
}
