"""The lesson, in a browser."""

import browsing
import numpy as np
import pytest
from browsing import NASTY, PHONE, fits_the_width, leave_and_come_back, numbers, valley
from playwright.sync_api import expect

import thalweg as tw
from thalweg.cli import main

browser, page = browsing.browser, browsing.page


@pytest.fixture(scope="module")
def lesson_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("lesson") / "lesson.html"
    main(["lesson", "-o", str(path)])
    return path


@pytest.fixture
def lesson(page, lesson_file):
    page.goto(lesson_file.as_uri())
    return page


@pytest.fixture(scope="module")
def shared_tab(browser, lesson_file):
    """Loading takes longer than most tests do."""
    with browsing.new_tab(browser) as tab:
        tab.goto(lesson_file.as_uri())
        yield tab


@pytest.fixture
def begun(shared_tab):
    enter(shared_tab, "#guess", "9")
    yield shared_tab
    shared_tab.once("dialog", lambda dialog: dialog.accept())
    shared_tab.click("#restart")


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
    outcomes = ["44, flew through", "16", "more than 60", "more than 60"]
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


def test_wrong_answers_are_refused_and_counted(begun):
    assert race(begun, "momentum", "0.13", "0.3") == "6"
    for attempt, wrong in enumerate(("5.8", "-5.8002", "0"), 1):
        enter(begun, "#answer-0", wrong)
        expect(begun.locator("#feedback-0")).to_contain_text(f"Not yet, after {attempt} attempt")
    for nonsense in ("-5.8.0", "0x10", "-5,8,", "Infinity"):
        enter(begun, "#answer-0", nonsense)
        expect(begun.locator("#feedback-0")).to_contain_text("not a number")
    enter(begun, "#answer-0", "-5.8001")
    expect(begun.locator("#feedback-0")).to_have_text("Right, in 4 attempts.")
    for wrong in ("-0.001", "0.0005", "-0.00050002"):
        enter(begun, "#answer-5", wrong)
        expect(begun.locator("#feedback-5")).to_contain_text("Not yet")
    expect(begun.locator("#outcome")).to_have_text("To pass")


def test_diverging_runs_bad_settings_and_a_fast_adam_do_not_pass(begun):
    for rate in ("0.3", "1e6", "1e300"):
        assert race(begun, "descent", rate) == "diverged"
    for rate, beta in (("-1", "0.5"), ("", "0.5"), ("0.1", "1")):
        race(begun, "momentum", rate, beta)
        expect(begun.locator("#race-note")).to_contain_text("must be")
    begun.fill("#beta", "0")
    assert race(begun, "adam", "1") == "6, flew through"
    expect(begun.locator("#race-rows tr")).to_have_count(4)
    expect(begun.locator("#race-done")).to_contain_text("○")
    assert "NaN" not in begun.inner_text("main")


def test_the_lessons_numbers_are_pythons(begun):
    for choice, rule in (
        ({"rule": "descent", "rate": 0.2}, tw.SGD(0.2)),
        ({"rule": "momentum", "rate": 0.13, "beta": 0.3}, tw.SGD(0.13, 0.3)),
        ({"rule": "adam", "rate": 0.3, "beta": 0.8, "beta2": 0.99}, tw.Adam(0.3, (0.8, 0.99))),
    ):
        path = begun.evaluate("choice => run(choice, 60).map(point => point.w)", choice)
        (expected,) = tw.view.step_table(valley, [0, 0], rule, 60, jac=True).columns
        np.testing.assert_allclose(path, expected["x"], rtol=1e-13, atol=0)


def test_an_older_tab_loses_none_of_a_newer_ones_work(page, lesson_file):
    older, newer = page, page.context.new_page()
    # As a tab that the browser has frozen, it hears nothing of the other.
    older.add_init_script(
        """for (const name of ["storage", "visibilitychange"])
             addEventListener(name, (event) => event.stopImmediatePropagation(), true);"""
    )
    for tab in (older, newer):
        tab.goto(lesson_file.as_uri())
    enter(newer, "#guess", "12")
    enter(newer, "#answer-0", "-5.8")
    race(newer, "descent", "0.2")
    newer.fill("#takeaway", "mine")
    older.bring_to_front()
    enter(older, "#guess", "44")
    older.click("#forward")
    for tab in (older, newer):
        expect(tab.locator("#stepping-note")).to_contain_text("Step 1 of")
        expect(tab.locator("#guess")).to_have_value("12")
        expect(tab.locator("#feedback-0")).to_contain_text("Right")
        expect(tab.locator("#race-rows tr")).to_have_count(1)
        expect(tab.locator("#takeaway")).to_have_value("mine")
        expect(tab.locator("#unkept")).to_be_hidden()


@pytest.mark.parametrize(
    "refusal",
    [
        "Object.defineProperty(window, 'localStorage', {get() { throw new Error('blocked'); }})",
        "Storage.prototype.setItem = () => { throw new Error('full'); }",
    ],
    ids=["blocked", "full"],
)
def test_refused_storage_is_announced_and_the_lesson_goes_on(page, lesson_file, refusal):
    page.add_init_script(refusal)
    page.goto(lesson_file.as_uri())
    expect(page.locator("#unkept")).to_be_visible()
    enter(page, "#guess", "9")
    page.click("#forward", click_count=2)
    expect(page.locator("#stepping-note")).to_contain_text("Step 2 of")


def test_the_first_wrong_answer_gets_a_pointer_to_its_mistake(begun):
    for i, wrong, pointer in (
        (0, "5.8", "check the sign"),
        (1, "1.2", "the old v₁"),
        (2, "-0.089", "power of ten"),
        (3, "-0.1", "plain descent"),
        (4, "0.00316", "You used m and s"),
        (5, "-0.001", "left out ε"),
    ):
        enter(begun, f"#answer-{i}", wrong)
        expect(begun.locator(f"#feedback-{i}")).to_contain_text("after 1 attempt")
        expect(begun.locator(f"#feedback-{i}")).to_contain_text(pointer)
    enter(begun, "#answer-0", "17")
    expect(begun.locator("#feedback-0")).to_contain_text("Find g₁")


def test_the_form_agrees_with_the_run_after_back_and_is_reset_by_a_new_start(lesson, tmp_path):
    enter(lesson, "#guess", "9")
    lesson.select_option("#rule", "adam")
    leave_and_come_back(lesson, tmp_path)
    rule = lesson.input_value("#rule")
    assert lesson.is_visible("#beta2") == (rule == "adam")
    lesson.click("#race")
    expect(lesson.locator("#race-note")).to_contain_text(rule.title())
    expect(lesson.locator("#race-note")).not_to_contain_text("diverged")

    race(lesson, "adam", "7", "0.5")
    lesson.once("dialog", lambda dialog: dialog.accept())
    lesson.click("#restart")
    enter(lesson, "#guess", "9")
    values = [lesson.input_value(f"#{name}") for name in ("rule", "rate", "beta")]
    assert values == ["momentum", "0.1", "0.9"]
    expect(lesson.locator("#beta2")).to_be_hidden()


def test_a_run_that_flies_through_counts_and_is_drawn_whole(begun):
    assert race(begun, "momentum", "0.336", "0.9") == "5, flew through"
    losses = begun.evaluate("byId('race-losses').data[0].y")
    assert (len(losses), round(losses[6])) == (61, 9)
    expect(begun.locator("#race-note")).to_contain_text("at step 6 the loss is 9")
    expect(begun.locator("#race-done")).to_contain_text("✓")
    expect(begun.locator("#race-done")).to_contain_text("flew through")
    assert race(begun, "descent", "0.2") == "8"


def test_diverging_means_that_the_swings_grow(begun):
    assert race(begun, "descent", "0.255") == race(begun, "descent", "0.2501") == "diverged"
    assert race(begun, "momentum", "0.476", "0.9") == "diverged"
    assert race(begun, "momentum", "0.475", "0.9") == "more than 60"
    assert race(begun, "adam", "1000") == "more than 60"


def test_a_path_that_leaves_the_frame_is_the_true_one_clipped(begun):
    race(begun, "adam", "20")
    path = begun.evaluate("(({x, y}) => [x, y])(byId('race-paths').data.at(-1))")
    (expected,) = tw.view.step_table(valley, [0, 0], tw.Adam(20), 60, jac=True).columns
    np.testing.assert_allclose(np.transpose(path), expected["x"], rtol=1e-9)
    assert begun.evaluate("byId('race-paths').layout.xaxis.range") == [-0.5, 6]


def test_numbers_are_read_as_meant_or_called_ambiguous(begun):
    enter(begun, "#answer-3", "1,000")
    expect(begun.locator("#feedback-3")).to_have_text("1,000 is ambiguous. Write 1000 or 1.")
    enter(begun, "#rate", "1,000")
    expect(begun.locator("#race-note")).to_contain_text("ambiguous")
    expect(begun.locator("#races")).to_be_hidden()
    enter(begun, "#answer-3", "-1/1000")
    expect(begun.locator("#feedback-3")).to_have_text("Right, in 1 attempt.")
    read = "texts => texts.map((text) => String(readNumber(text).number))"
    same = ["-10^-3", "−10⁻³", "-10**(-3)", "-0,001", "-1x10^-3", "-1/10^3", "1/-1e3"]
    assert set(begun.evaluate(read, same)) == {"-0.001"}
    assert set(begun.evaluate(read, ["1/0", "1/", "1/2/3", "10-3", "-1/1,000", "1½"])) == {"NaN"}


def test_only_different_runs_unlock_the_answer(begun):
    for rate in ("0.1", "0.1", "0,1", "1/10", "1e-1"):
        race(begun, "descent", rate)
    expect(begun.locator("#race-note")).to_contain_text("counts once")
    expect(begun.locator("#race-rows tr")).to_have_count(1)
    expect(begun.locator("#hint-button")).to_be_disabled()
    expect(begun.locator("#solution-button")).to_be_disabled()


def test_the_text_explains_its_symbols(begun):
    adam = begun.locator(".card", has_text="Adam, at step")
    expect(adam).to_contain_text("ε (epsilon) is a tiny number")
    assert not {"v", "V"} & set(adam.locator("i").all_inner_texts())
    headings = begun.locator("thead").first.inner_text().replace("\N{SOFT HYPHEN}", "")
    assert "Momentum's v\tMomentum's w" in headings
