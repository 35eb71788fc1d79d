"""The page that plays runs, in a browser."""

import json
import time
from pathlib import Path

import browsing
import numpy as np
import pytest
import watch_smoothing
from browsing import NASTY, PHONE, fits_the_width, leave_and_come_back, numbers, valley
from playwright.sync_api import expect

import thalweg as tw
from thalweg.cli import main

browser, page = browsing.browser, browsing.page

RATES = [*np.geomspace(0.002, 0.2, 10).round(4).tolist(), 0.3, 90.0]
COLUMNS = "loss", "step", "evaluations", "seconds", "chosen"


def fit(method, fun=valley, **options):
    with np.errstate(over="ignore"):
        return tw.minimize(fun, [0, 0], method, **{"jac": True, "max_steps": 200} | options)


def scripted(losses, **options):
    """A run whose loss at each step is given."""
    left = iter(losses)
    return fit(
        tw.SGD(0.1), lambda w: (next(left), np.ones(2)), max_steps=len(losses) - 1, **options
    )


def long_name(rate):
    return f"plain descent on the valley, with no momentum and no decay, at rate {rate}"


def visit(page, path):
    page.goto(path.as_uri())
    expect(page.locator("#position")).to_contain_text("step")
    return page


@pytest.fixture
def show(page, tmp_path):
    def write_and_visit(runs):
        tw.view.write_playback(runs, tmp_path / "runs.html")
        return visit(page, tmp_path / "runs.html")

    return write_and_visit


@pytest.fixture(scope="module")
def sweep_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "runs.html"
    tw.view.write_playback({long_name(rate): fit(tw.SGD(rate)) for rate in RATES}, path)
    return path


@pytest.fixture
def sweep(page, sweep_file):
    return visit(page, sweep_file)


def row_of(page, name):
    return page.locator("#runs tr", has=page.get_by_label(f"Show {name}", exact=True))


def readout(page, name):
    return dict(zip(COLUMNS, row_of(page, name).locator("td").all_inner_texts()[1:], strict=True))


def drawn(page, kind="curve", panel=0):
    return page.evaluate(f"byId('chart-{panel}').data.filter(({{meta}}) => meta === '{kind}')")


def limits(page, axis, panel=0):
    found = page.evaluate(f"byId('chart-{panel}').layout.{axis}axis")
    return [10**end if found["type"] == "log" else end for end in found["range"]]


def place(page, time, panel=0):
    """Where a time is on the screen, half way up a chart with a linear horizontal axis."""
    area, (low, high) = page.locator(".area").nth(panel), limits(page, "x", panel)
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return box["x"] + box["width"] * (time - low) / (high - low), box["y"] + box["height"] / 2


def zoom(page, start, end):
    page.mouse.move(*place(page, start))
    page.mouse.down()
    page.mouse.move(*place(page, end), steps=2)
    page.mouse.up()


def test_playing_two_runs_on_a_phone(page, tmp_path):
    a, b, output = (tmp_path / name for name in ("a.jsonl", "b.jsonl", "runs.html"))
    adam = tw.Adam(tw.schedules.cosine(0.3, 200))
    history = fit(adam, trace=a, callback=lambda run: run.record(**{NASTY: run.x[1]})).history
    diverged = fit(tw.SGD(90.0), trace=b)
    main(["view", str(a), str(b), "--names", NASTY, "b", "-o", str(output)])
    page.set_viewport_size(PHONE)
    visit(page, output)
    assert readout(page, "b")["step"] == str(diverged.nit)

    page.press("#slider", "Home")
    for _ in range(7):
        page.keyboard.press("ArrowRight")
    assert numbers(readout(page, NASTY)["loss"]) == pytest.approx([history["fun"][7]], rel=1e-5)
    for title, name in {"rate": "lr", "largest gradient": "grad_norm", NASTY: NASTY}.items():
        page.select_option("#quantity", label=title)
        assert numbers(readout(page, NASTY)["chosen"]) == pytest.approx([history[name][7]], 1e-4)

    page.press("#slider", "Space")
    page.wait_for_function("slider.valueAsNumber > 9")
    page.click("#play")
    paused = page.input_value("#slider")
    page.wait_for_timeout(300)
    assert page.input_value("#slider") == paused

    page.mouse.move(*place(page, 20))
    assert NASTY in page.text_content("#pointed")
    assert page.locator("main b").count() == 0
    kinds = """[0, 3].map((k) => byId(`chart-${k}`).layout)
                     .flatMap(({xaxis, yaxis}) => [xaxis.type, yaxis.type])"""
    assert page.evaluate(kinds) == ["linear", "log", "linear", "linear"]
    page.check("#log-clock")
    page.uncheck("#log-values")
    assert page.evaluate(kinds) == ["log", "linear", "log", "linear"]
    page.select_option("#clock", "nfev")
    expect(page.locator("#position")).to_have_text(f"evaluation {history['nfev'][-1]}")
    assert fits_the_width(page)


def test_values_are_readable_over_the_veil_and_are_those_drawn(show):
    result = fit(tw.SGD(0.05), lambda w: (valley(w)[0] + 1e6, valley(w)[1]))
    page = show(result)
    page.fill("#slider", "10")
    page.mouse.move(*place(page, 30))
    expect(page.locator("#pointed strong")).to_have_text("step 30")
    above_the_least = result.history["fun"][30] - result.history["fun"].min()
    assert drawn(page)[0]["y"][30] == above_the_least
    assert numbers(page.inner_text("#pointed .value")) == pytest.approx([above_the_least], 1e-6)
    page.add_style_tag(content="#pointed, .veil { pointer-events: auto !important }")
    assert page.evaluate("""() => {
        const {x, y} = byId("pointed").getBoundingClientRect();
        const stack = document.elementsFromPoint(x + 9, y + 9);
        return byId("pointed").contains(stack[0]) && stack.includes(charts[0].veil);
    }""")


def test_diverging_runs_flatten_nothing_and_the_axis_fits_what_is_in_view(sweep):
    assert 13 < limits(sweep, "y")[1] < 1e4
    expect(sweep.locator("figcaption").first).to_contain_text("2 diverging runs cut off")
    row_of(sweep, long_name(RATES[9])).get_by_role("checkbox").uncheck()
    assert len(drawn(sweep)) == 11

    row_of(sweep, long_name(90.0)).get_by_role("button").click()
    assert len(drawn(sweep)) == 1
    assert limits(sweep, "y")[1] > 1e300
    row_of(sweep, long_name(RATES[0])).get_by_role("button").click()
    zoom(sweep, 100, 150)
    losses, (low, high) = drawn(sweep)[0]["y"], limits(sweep, "y")
    assert 0.9 * losses[150] < low < losses[150] < losses[100] < high < 1.1 * losses[100]
    row_of(sweep, long_name(RATES[0])).get_by_role("button").click()
    assert len(drawn(sweep)) == 12


def test_twelve_runs_have_one_sorted_table_beside_the_charts_and_twelve_colours(sweep):
    assert len({curve["line"]["color"] for curve in drawn(sweep)}) == 12
    table, chart = (sweep.locator(name).bounding_box() for name in ("table", "#chart-0"))
    assert table["x"] >= chart["x"] + chart["width"]
    assert max(box["y"] + box["height"] for box in (table, chart)) < sweep.viewport_size["height"]
    for position in ("200", "3"):
        sweep.fill("#slider", position)
        cells = sweep.locator("#runs td:nth-child(2)").all_inner_texts()
        losses = [numbers(cell)[0] for cell in cells]
        assert losses == sorted(losses)
    shown = readout(sweep, long_name(0.3))
    assert shown["evaluations"] == "4"
    assert 0 < numbers(shown["seconds"])[0] < 60
    sweep.set_viewport_size(PHONE)
    assert sweep.locator("#chart-0").bounding_box()["y"] < PHONE["height"] - 150


def test_endings_and_stages_are_shown_for_results_and_traces(show, tmp_path):
    def undefined_past_2(w):
        return valley(w) if w[0] < 2 else (np.nan, w)

    broken = fit(tw.SGD(0.1), undefined_past_2, trace=tmp_path / "broken")
    staged = fit([tw.Stage(tw.Adam(0.1), 7), tw.LBFGS()], trace=tmp_path / "staged")
    page = show([broken, staged, tmp_path / "broken", tmp_path / "staged"])
    for names, ending in (
        (("run 1", "broken"), "✕ not finite"),
        (("run 2", "staged"), "converged"),
    ):
        for name in names:
            expect(row_of(page, name)).to_contain_text(ending)
    page.click("summary")
    for story in (broken.message, "From step 7, stage 2"):
        expect(page.get_by_text(story).filter(visible=True)).to_have_count(2)
    expected = [([broken.nit], ["x"]), ([7, staged.nit], ["diamond-open", "circle"])]
    assert [(each["x"], each["marker"]["symbol"]) for each in drawn(page, "marks")] == expected * 2
    expect(page.locator("#chart-0")).to_contain_text("stage 2")


def test_a_trace_of_format_1_opens_whole(show):
    page = show(Path(__file__).parent / "stored" / "trace-1.jsonl")
    assert drawn(page)[0]["y"] == pytest.approx([13, 5.92, 3.754])
    assert drawn(page, panel=3)[0]["y"] == [3, 1.38]
    expect(row_of(page, "trace-1")).to_contain_text("no ending recorded")


@pytest.mark.parametrize("losses", [[2.3], [2.3, 1.9], np.linspace(2.3, 0.3, 99).tolist()], ids=len)
def test_short_and_steady_runs_get_sensible_axes(show, losses):
    page = show(scripted(losses))
    assert drawn(page)[0]["y"] == losses
    (low, high), (first, last) = limits(page, "y"), limits(page, "x")
    assert losses[-1] / 3 < low < losses[-1] <= losses[0] < high < losses[0] * 3
    assert -2 < first < 0 <= len(losses) - 1 < last < len(losses) + 2
    expect(page.locator("#chart-0 .point").first).to_be_visible()


def test_seconds_count_from_step_0(show):
    delays = [0.3]

    def slow_to_start(w):
        time.sleep(delays.pop() if delays else 0)
        return valley(w)

    result = fit(tw.SGD(0.1), slow_to_start, max_steps=5)
    page, seconds = show(result), result.history["time"]
    page.select_option("#clock", "time")
    assert seconds[0] >= 0.3
    assert drawn(page)[0]["x"] == pytest.approx(seconds - seconds[0], abs=1e-6)
    page.click("#earlier")
    assert readout(page, "run 1")["step"] == "4"


def around_the_highest(curve):
    top = np.argmax(curve["y"])
    return curve["x"][top - 1 : top + 2]


def test_a_results_lone_spike_is_one_step_wide(show):
    losses = np.linspace(2, 1, 30_000)
    losses[12_345] = 50
    page = show(scripted(losses, callback=lambda run: run.record(odd=run.step == 23_457)))
    assert around_the_highest(drawn(page, panel=3)[0]) == [23_456, 23_457, 23_458]
    zoom(page, 12_000, 13_000)
    assert around_the_highest(drawn(page)[0]) == [12_344, 12_345, 12_346]
    assert limits(page, "y")[1] > 50


def test_a_long_trace_is_thinned_and_its_spike_is_one_step_wide(show, tmp_path):
    losses = np.exp(np.random.default_rng(0).normal(size=200_000))
    losses[165_432] = 1e9
    rows = [{"step": k, "fun": v, "nfev": k, "time": k} for k, v in enumerate(losses.tolist())]
    rows[0]["thalweg_trace"] = 1
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = show(tmp_path / "long.jsonl")
    (curve,) = drawn(page)
    assert len(curve["x"]) < 3700
    assert (around_the_highest(curve), curve["x"][-1]) == ([165_431, 165_432, 165_433], 199_999)
    expect(page.locator("#thinned")).to_be_visible()


def test_a_value_is_shown_as_what_it_is(show, tmp_path):
    values, path = {2: 0.99965, 3: 0.9999996, 10: np.nan, 11: 0.5}, tmp_path / "run"

    def record(run):
        if run.step in values:
            run.record(accuracy=values[run.step])

    result = fit(tw.SGD(0.01), callback=record, trace=path)
    page = show({"trace": path, "result": result})
    expected = {1: "–", 2: "0.99965", 3: "0.9999996", 10: "not finite", 150: "0.5\nat step 11"}
    for step, text in expected.items():
        page.fill("#slider", str(step))
        assert readout(page, "trace")["chosen"] == readout(page, "result")["chosen"] == text
    assert drawn(page, panel=3)[0]["y"] == [0.99965, 0.9999996, None, 0.5]


@pytest.mark.skipif(browsing.IS_FIREFOX, reason="swipes through Chromium's own protocol")
def test_on_a_phone_a_swipe_scrolls_and_buttons_take_one_step(page, sweep_file):
    page.set_viewport_size(PHONE)
    device = page.context.new_cdp_session(page)
    device.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    visit(page, sweep_file)

    def swipe(right, down):
        x, y = place(page, 60)
        for k, kind in enumerate(["touchStart", *["touchMove"] * 5]):
            points = [{"x": x + right * k / 5, "y": y + down * k / 5}]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    swipe(80, 0)
    expect(page.locator("#zoom-out")).to_be_enabled()
    zoomed, scrolled = limits(page, "x"), page.evaluate("scrollY")
    swipe(20, -200)
    page.wait_for_function(f"scrollY > {scrolled + 100}")
    assert limits(page, "x") == zoomed
    for button, step in (("#earlier", 199), ("#earlier", 198), ("#later", 199)):
        page.click(button)
        expect(page.locator("#position")).to_have_text(f"step {step}")


def test_arrow_keys_work_anywhere_and_a_zoom_outlasts_a_tick(sweep):
    sweep.keyboard.press("ArrowLeft")
    expect(sweep.locator("#position")).to_have_text("step 199")
    zoom(sweep, 50.5, 99.5)
    for box in ("#log-values", "#lowered", "#log-clock", "#runs tr:first-child input"):
        sweep.click(box)
        for panel in range(3):
            assert limits(sweep, "x", panel) == pytest.approx([50, 100])
    sweep.keyboard.press("ArrowLeft")
    expect(sweep.locator("#position")).to_have_text("step 198")
    for panel in range(3):
        expect(sweep.locator(f"#chart-{panel} .xtitle")).to_have_text("steps")
        assert sweep.locator(f"#chart-{panel} .xtick").count() > 1
    if browsing.IS_FIREFOX:  # where Playwright sends no double click
        sweep.click("#zoom-out")
    else:
        sweep.dblclick(".area >> nth=0")
    assert limits(sweep, "x")[1] > 200


def test_after_back_the_controls_and_the_chart_agree(sweep, tmp_path):
    sweep.select_option("#clock", "nfev")
    sweep.check("#log-clock")
    sweep.uncheck("#log-values")
    sweep.fill("#slider", "20")
    leave_and_come_back(sweep, tmp_path)
    expect(sweep.locator("#position")).to_contain_text(sweep.input_value("#slider"))
    layout = sweep.evaluate("byId('chart-0').layout")
    assert layout["xaxis"]["title"]["text"] == sweep.text_content("#clock :checked")
    assert (layout["xaxis"]["type"] == "log") == sweep.is_checked("#log-clock")
    assert (layout["yaxis"]["type"] == "log") == sweep.is_checked("#log-values")


def test_the_demos_page_has_the_distance_and_the_rate_at_every_step(page, tmp_path):
    watch_smoothing.main(tmp_path / "runs.html")
    visit(page, tmp_path / "runs.html")
    halving, constant = (readout(page, f"{name} rate") for name in ("Halving", "Constant"))
    assert numbers(halving["chosen"])[0] < 1e-10 < 1e-3 < numbers(constant["chosen"])[0]
    assert [curve["y"][-1] for curve in drawn(page, panel=1)] == [0.025, 0.05]
    lengths = [len(curve["x"]) for panel in range(4) for curve in drawn(page, panel=panel)]
    assert lengths == [int(halving["step"]) + 1] * 8
    expect(page.locator("#lowered")).to_be_checked()
