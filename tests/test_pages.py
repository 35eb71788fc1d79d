"""Both pages, driven in headless Chromium with no network."""

import json
import shutil

import numpy as np
import operations
import pytest
import watch_smoothing
from playwright.sync_api import expect, sync_playwright

import thalweg as tw
from thalweg.cli import main
from thalweg.rules import RULES
from thalweg.view.javascript import rule_source

PHONE = {"width": 360, "height": 740}
NASTY = "</script><b>x"


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    context, faults = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield page
    context.close()
    assert faults == []


def numbers(text):
    return [float(part) for part in text.replace("−", "-").strip("()").split(", ")]


def fits_the_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def valley(w):
    return (w[0] - 3) ** 2 + 4 * (w[1] + 1) ** 2, np.array([2 * (w[0] - 3), 8 * (w[1] + 1)])


@pytest.fixture(scope="module")
def lesson_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("lesson") / "lesson.html"
    main(["lesson", "-o", str(path)])
    return path


@pytest.fixture
def lesson(page, lesson_file):
    page.goto(lesson_file.as_uri())
    return page


def enter(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


def race(page, rule, rate, beta=None):
    page.select_option("#rule", rule)
    if beta is not None:
        page.fill("#beta", beta)
    enter(page, "#rate", rate)
    return page.inner_text("#race-rows tr:first-child td:last-child")


def test_the_lesson_from_start_to_pass_on_a_phone_by_keyboard(lesson):
    lesson.set_viewport_size(PHONE)
    expect(lesson.locator("#descent-steps")).to_have_text("8")
    enter(lesson, "#guess", "soon")
    expect(lesson.locator("#rest")).to_be_hidden()
    enter(lesson, "#guess", " 5 ")
    expect(lesson.locator("#guess")).not_to_be_editable()

    lesson.keyboard.press("Tab")
    for _ in range(10):
        lesson.keyboard.press("Space")
    table = tw.view.step_table(valley, [0, 0], tw.SGD(0.1, 0.9), beside=tw.SGD(0.1), jac=True)
    (fast, plain), rows = table.columns, lesson.locator("#stepping-rows tr").all_inner_texts()
    assert len(rows) == 9
    for k, row in list(enumerate(rows))[1:]:
        losses = fast["loss"][k], plain["loss"][k]
        expected = [k, *fast["v"][k], *fast["x"][k], *losses, losses[0] - losses[1]]
        shown = [number for cell in row.split("\t") for number in numbers(cell)]
        np.testing.assert_allclose(shown, expected, rtol=5e-4, atol=1e-12)
    assert lesson.evaluate("byId('stepping-chart').data.map(line => line.x.length).slice(2)") == [
        9,
        9,
    ]

    typed = "−5,8", " 1 , 58 ", "-8.9E-1", "−1 × 10⁻³", "+9.99999e−4", "–.000 5"
    for i, answer in enumerate(typed):
        enter(lesson, f"#answer-{i}", answer)
        expect(lesson.locator(f"#feedback-{i}")).to_have_text("Right, in 1 attempt.")
    expect(lesson.locator("#puzzle")).to_be_visible()

    races = [("momentum", "0,1", "0.9"), ("descent", "0.1"), ("descent", "0.25"), ("adam", "1e-3")]
    outcomes = ["44", "16", "more than 60", "more than 60"]
    for count, (settings, outcome) in enumerate(zip(races, outcomes, strict=True), 1):
        assert race(lesson, *settings) == outcome
        assert lesson.is_enabled("#hint-button") == (count >= 3)
    assert not lesson.is_enabled("#solution-button")
    assert race(lesson, "descent", "0.19") == "8" or race(lesson, "descent", "0.2") == "8"
    lesson.press("#solution-button", "Enter")
    expect(lesson.locator("#solution")).to_contain_text("takes 6 steps")
    lesson.press("#verdict-button", "Enter")
    expect(lesson.locator("#against-guess")).to_contain_text(
        "guessed 5 steps, and momentum takes 44"
    )
    expect(lesson.locator("#outcome")).to_have_text("You have passed.")
    lesson.fill("#takeaway", NASTY)
    assert fits_the_width(lesson)

    before = lesson.inner_text("#stepping-rows"), lesson.inner_text("#race-rows")
    lesson.reload()
    expect(lesson.locator("#outcome")).to_have_text("You have passed.")
    expect(lesson.locator("#takeaway")).to_have_value(NASTY)
    assert before == (lesson.inner_text("#stepping-rows"), lesson.inner_text("#race-rows"))

    lesson.once("dialog", lambda dialog: dialog.accept())
    lesson.click("#restart")
    lesson.reload()
    expect(lesson.locator("#rest")).to_be_hidden()


def test_wrong_answers_are_refused_and_counted(lesson):
    enter(lesson, "#guess", "44")
    assert race(lesson, "momentum", "0.13", "0.3") == "6"
    for attempt, wrong in enumerate(("5.8", "-5.8002", "0"), 1):
        enter(lesson, "#answer-0", wrong)
        expect(lesson.locator("#feedback-0")).to_contain_text(f"Not yet, after {attempt} attempt")
    for nonsense in ("-5.8.0", "0x10", "-5,8,", "Infinity"):
        enter(lesson, "#answer-0", nonsense)
        expect(lesson.locator("#feedback-0")).to_contain_text("not a number")
    enter(lesson, "#answer-0", "-5.8001")
    expect(lesson.locator("#feedback-0")).to_have_text("Right, in 4 attempts.")
    for wrong in ("-0.001", "0.0005", "-0.00050002"):
        enter(lesson, "#answer-5", wrong)
        expect(lesson.locator("#feedback-5")).to_contain_text("Not yet")
    expect(lesson.locator("#outcome")).to_have_text("To pass")


def test_diverging_runs_bad_settings_and_a_fast_adam_do_not_pass(lesson):
    enter(lesson, "#guess", "9")
    for rate in ("0.3", "1e6", "1e300"):
        assert race(lesson, "descent", rate) == "diverged"
    for rate, beta in (("-1", "0.5"), ("", "0.5"), ("0.1", "1")):
        race(lesson, "momentum", rate, beta)
        expect(lesson.locator("#race-note")).to_contain_text("must be")
    lesson.fill("#beta", "0")
    assert int(race(lesson, "adam", "1")) <= 8
    expect(lesson.locator("#race-rows tr")).to_have_count(4)
    expect(lesson.locator("#race-done")).to_contain_text("○")
    assert "NaN" not in lesson.inner_text("main")


def test_the_lessons_numbers_are_pythons(lesson):
    for choice, rule in (
        ({"rule": "descent", "rate": 0.2}, tw.SGD(0.2)),
        ({"rule": "momentum", "rate": 0.13, "beta": 0.3}, tw.SGD(0.13, 0.3)),
        ({"rule": "adam", "rate": 0.3, "beta": 0.8, "beta2": 0.99}, tw.Adam(0.3, (0.8, 0.99))),
    ):
        path = lesson.evaluate("choice => run(choice, 60).map(point => point.w)", choice)
        (expected,) = tw.view.step_table(valley, [0, 0], rule, 60, jac=True).columns
        np.testing.assert_allclose(path, expected["x"], rtol=1e-13, atol=0)


@pytest.mark.parametrize("kind", RULES)
def test_every_rule_runs_as_javascript(kind, page):
    rule, gradients = kind(0.1, weight_decay=0.1), np.random.default_rng(0).normal(size=9).tolist()
    optimizer = tw.Optimizer(x := np.ones(()), rule)
    for g in gradients:
        optimizer.step(g)
    fold = "(s, g) => rule.step({...s, '.g': g}, rule.settings), {...rule.start, '.x': 1}"
    state = page.evaluate(
        f"gs => {{ const rule = {rule_source(rule)}; return gs.reduce({fold}); }}", gradients
    )
    assert state[".x"] == pytest.approx(x, rel=1e-13)


def test_every_operation_means_the_same_in_javascript(page):
    rule = rule_source(operations.RULE)
    step = "(s, g) => rule.step({...s, '.g': g}, rule.settings), {...rule.start, '.x': 0}"
    states = page.evaluate(
        f"pairs => {{ const rule = {rule}; return pairs.map(gs => gs.reduce({step})); }}",
        np.c_[operations.FIRST, operations.SECOND].tolist(),
    )
    assert operations.disagreements({key: [s[key] for s in states] for key in states[0]}) == {}


def readout(page, run):
    card = page.locator("#readouts .card").nth(run)
    return dict(
        zip(card.locator("dt").all_inner_texts(), card.locator("dd").all_inner_texts(), strict=True)
    )


def open_playback(page, path):
    page.goto(path.as_uri())
    expect(page.locator("#position")).to_contain_text("step")


def test_playing_two_runs(page, tmp_path):
    a, b, output = (tmp_path / name for name in ("a.jsonl", "b.jsonl", "runs.html"))
    rate, settings = tw.schedules.cosine(0.3, 200), {"jac": True, "max_steps": 200}
    history = tw.minimize(
        valley,
        [0, 0],
        tw.Adam(rate),
        trace=a,
        callback=lambda run: run.record(**{NASTY: run.x[1]}),
        **settings,
    ).history
    with np.errstate(over="ignore"):
        diverged = tw.minimize(valley, [0, 0], tw.SGD(90.0), trace=b, **settings)
    main(["view", str(a), str(b), "--names", NASTY, "b", "-o", str(output)])
    page.set_viewport_size(PHONE)
    open_playback(page, output)
    assert page.locator("#readouts h3").all_inner_texts() == [NASTY, "b"]
    assert readout(page, 1)["step"] == str(diverged.nit)

    page.press("#slider", "Home")
    for _ in range(7):
        page.keyboard.press("ArrowRight")
    shown = {name: numbers(text)[0] for name, text in readout(page, 0).items()}
    names = {
        "step": "step",
        "loss": "fun",
        "rate": "lr",
        "largest gradient": "grad_norm",
        NASTY: NASTY,
    }
    assert shown == pytest.approx({title: history[n][7] for title, n in names.items()}, rel=5e-3)
    assert shown["loss"] == pytest.approx(history["fun"][7], rel=1e-8)

    page.keyboard.press("Space")
    page.wait_for_function("slider.valueAsNumber > 9")
    page.click("#play")
    paused = page.input_value("#slider")
    page.wait_for_timeout(300)
    assert page.input_value("#slider") == paused

    page.hover("#chart", position={"x": 80, "y": 100})
    expect(page.locator(".hoverlayer")).to_contain_text(NASTY)
    assert page.locator("main b").count() == 0
    kinds = "['xaxis', 'yaxis', 'yaxis4'].map(name => byId('chart').layout[name].type)"
    assert page.evaluate(kinds) == ["linear", "log", "linear"]
    page.check("#log-clock")
    page.uncheck("#log-values")
    assert page.evaluate(kinds) == ["log", "linear", "linear"]
    page.select_option("#clock", "nfev")
    expect(page.locator("#position")).to_have_text(f"evaluation {history['nfev'][-1]}")
    assert fits_the_width(page)


def test_a_million_steps_are_thinned_and_keep_their_spike(page, tmp_path):
    losses = np.exp(np.random.default_rng(0).normal(size=10**6))
    losses[765_432] = 1e9
    first = {"step": 0, "fun": 1, "grad_norm": 1, "lr": 1, "nfev": 1, "time": 0, "thalweg_trace": 1}
    lines = (
        f'{{"step": {k}, "fun": {v}, "nfev": {k}, "time": {k}}}'
        for k, v in enumerate(losses.tolist())
        if k
    )
    (tmp_path / "long.jsonl").write_text("\n".join([json.dumps(first), *lines]))
    tw.view.write_playback(tmp_path / "long.jsonl", tmp_path / "runs.html")
    open_playback(page, tmp_path / "runs.html")
    line = page.evaluate("({x: byId('chart').data[0].x, y: byId('chart').data[0].y})")
    assert len(line["x"]) < 2500
    assert (line["x"][np.argmax(line["y"])], line["x"][-1]) == (765_432, 999_999)
    expect(page.locator("#thinned")).to_be_visible()


def test_the_demos_page_has_the_distance_and_the_rate_at_every_step(page, tmp_path):
    watch_smoothing.main(tmp_path / "runs.html")
    open_playback(page, tmp_path / "runs.html")
    halving, constant = readout(page, 0), readout(page, 1)
    assert numbers(halving["distance"])[0] < 1e-10 < 1e-3 < numbers(constant["distance"])[0]
    assert (halving["rate"], constant["rate"]) == ("0.025", "0.05")
    lengths = page.evaluate("byId('chart').data.map(line => line.x.length)")
    assert lengths == [int(halving["step"]) + 1] * 8
