// The pointer over a chart: a box of values, and a drag that zooms.

const [LEAST_DRAG, BOX_GAP] = [12, 14];

function nearestRow(times, now) {
  const row = rowAt(times, now);
  return times[row + 1] - now < now - times[row] ? row + 1 : row;
}

/** The time of a drawn row that is nearest to a place across the chart. */
function timeNear(share) {
  const now = across.at(share);
  const times = shownRuns().map((run) => run[clock()][nearestRow(run[clock()], now)]);
  return times.reduce((a, b) => (Math.abs(b - now) < Math.abs(a - now) ? b : a), Infinity);
}

function pointedLines(panel, now) {
  return shownRuns()
    .filter((run) => run.values[panel] && run[clock()][0] <= now && now <= run[clock()].at(-1))
    .map((run) => {
      const { value, since } = reading(run, panel, rowAt(run[clock()], now));
      return { run, value: asDrawn(value, panel), since };
    })
    .sort((a, b) => rank(b.value) - rank(a.value))
    .map(({ run, ...read }) => {
      const value = element("span", { className: "value" }, ...readingNodes(read, 7));
      return element("div", {}, swatchOf(run), nameOf(run), value);
    });
}

function showValues(panel, now, { clientX, clientY }) {
  const box = byId("pointed");
  box.replaceChildren(element("strong", {}, moment(now)), ...pointedLines(panel, now));
  box.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsRight = clientX + BOX_GAP + box.offsetWidth <= clientWidth;
  const left = fitsRight ? clientX + BOX_GAP : clientX - BOX_GAP - box.offsetWidth;
  const top = Math.min(clientY + BOX_GAP, clientHeight - box.offsetHeight);
  Object.assign(box.style, { left: `${Math.max(left, 0)}px`, top: `${Math.max(top, 0)}px` });
}

function showBand({ band }, from, to) {
  band.hidden = false;
  band.style.insetInline = `${100 * Math.min(from, to)}% ${100 * (1 - Math.max(from, to))}%`;
}

function stopPointing() {
  for (const shown of [byId("pointed"), ...charts.map(({ band }) => band)]) shown.hidden = true;
}

/** No narrower than one tick of the clock. */
function spanBetween(...shares) {
  const [from, to] = shares.map(across.at).sort((a, b) => a - b);
  return clock() === "time" ? [from, Math.max(to, from + 1e-6)] : [Math.floor(from), Math.ceil(to)];
}

/** The browser keeps upright swipes for scrolling, and cancels the pointer when it takes one. */
function followPointer(chart, zoomTo) {
  const { area, panel } = chart;
  let dragStart = null;
  const shareOf = ({ clientX }) => clamped((clientX - area.getBoundingClientRect().left) / area.clientWidth, 0, 1);
  const isDrag = (event) => dragStart !== null && Math.abs(shareOf(event) - dragStart) * area.clientWidth > LEAST_DRAG;
  area.onpointermove = (event) => {
    stopPointing();
    if (isDrag(event)) return showBand(chart, dragStart, shareOf(event));
    if (!shownRuns().length) return;
    const now = timeNear(shareOf(event));
    showBand(chart, across.share(now), across.share(now));
    showValues(panel, now, event);
  };
  area.onpointerdown = (event) => {
    if (event.button) return;
    area.setPointerCapture(event.pointerId);
    dragStart = shareOf(event);
    area.onpointermove(event);
  };
  area.onpointerup = (event) => {
    if (isDrag(event)) zoomTo(spanBetween(dragStart, shareOf(event)));
    dragStart = null;
  };
  area.onpointercancel = () => {
    dragStart = null;
    stopPointing();
  };
  // A finger leaves as it lifts, and the values that it asked for should stay.
  area.onpointerleave = ({ pointerType }) => pointerType === "touch" || stopPointing();
  area.ondblclick = () => zoomTo(null);
}
