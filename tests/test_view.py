"""Plots, step tables, thinning and the command."""

import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thalweg as tw
from thalweg.charts.runs import thinned
from thalweg.cli import main
from thalweg.rules import ELEMENTWISE

mpl.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def valley(w):
    return (w[0] - 3) ** 2 + 4 * (w[1] + 1) ** 2


def test_a_result_plots_its_history():
    result = tw.minimize(valley, [0, 0], tw.Adam(0.1), callback=lambda run: run.record(w=run.x[1]))
    figure = result.plot(against="nfev")
    figure.canvas.draw()
    assert [a.get_ylabel() for a in figure.axes] == ["loss", "rate", "largest gradient", "w"]
    assert [a.get_yscale() for a in figure.axes] == ["log", "linear", "log", "linear"]
    expected = np.column_stack([result.history["nfev"], result.history["fun"]])
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_xydata(), expected)


def test_runs_are_compared_above_their_least_loss_and_names_stay_text(tmp_path):
    first = tw.minimize(lambda w: valley(w) - 1e6, [0, 0])
    tw.minimize(lambda w: valley(w) - 1e6, [0, 0], "adam", max_steps=9, trace=tmp_path / "t")
    figure = tw.view.plot_runs({r"_costs $\oops$": first, "b": tmp_path / "t"})
    figure.canvas.draw()
    loss = figure.axes[0]
    assert (loss.get_ylabel(), len(loss.get_legend().texts)) == ("loss above the least", 2)
    assert loss.lines[1].get_ydata()[0] == pytest.approx(13)


def test_a_run_that_never_started_still_plots():
    figure = tw.minimize(lambda w: np.nan, [0, 0]).plot()
    figure.canvas.draw()
    assert not figure.axes[0].lines[0].get_ydata().size


def test_a_schedules_curve():
    (axes,) = tw.view.plot_schedule({"a": tw.schedules.linear(1, 4), "b": 0.5}, 4).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 0.75, 0.5, 0.25, 0], [0.5] * 5]


def test_paths_over_contours_leave_a_diverging_one_out_of_the_frame():
    methods = {"momentum": tw.SGD(0.1, 0.9), "too fast": tw.SGD(0.3)}
    figure = tw.view.plot_paths(valley, [0, 0], methods)
    figure.canvas.draw()
    (axes,) = figure.axes
    np.testing.assert_allclose(
        axes.lines[0].get_xydata()[:3], [[0, 0], [0.6, -0.8], [1.62, -1.68]], atol=1e-6
    )
    assert -5 < axes.get_ylim()[0] < -1 < axes.get_ylim()[1] < 5
    (contours,) = axes.collections
    for level, path in zip(contours.levels, contours.get_paths(), strict=True):
        np.testing.assert_allclose(valley(path.vertices.T), level, atol=0.01)


def test_contours_stay_inside_the_bounds():
    def guarded(w):
        assert (w >= 0).all()
        return valley(w)

    (axes,) = tw.view.plot_paths(guarded, [1, 1], "lbfgs", bounds=(0, None)).axes
    np.testing.assert_allclose(axes.lines[0].get_xydata()[-1], [3, 0], atol=1e-6)


@given(st.integers(5001, 300_000), st.integers(0, 2**32))
def test_thinning_keeps_the_ends_and_every_lone_spike(size, seed):
    rng = np.random.default_rng(seed)
    values, rare = rng.random(size), np.full(size, np.nan)
    spikes = (np.arange(20) + rng.random(20) / 2) * size // 20
    values[spikes.astype(int)] = rng.choice([-9, 9], 20)
    rare[at := rng.integers(size)] = 1
    kept = thinned({"step": np.arange(size), "fun": values, "rare": rare})
    assert {0, size - 1, at, *spikes, *(spikes + 1)} <= set(kept["step"])
    assert len(kept["step"]) < 3700
    np.testing.assert_array_equal(kept["fun"], values[kept["step"]])


def test_the_steps_of_momentum_beside_descent():
    table = tw.view.step_table(valley, [0, 0], tw.SGD(0.1, 0.9), 2, beside=tw.SGD(0.1))
    momentum, descent = table.columns
    np.testing.assert_allclose(momentum["v"][1:], [[-6, 8], [-10.2, 8.8]])
    np.testing.assert_allclose(momentum["x"], [[0, 0], [0.6, -0.8], [1.62, -1.68]])
    np.testing.assert_allclose(
        [momentum["loss"], descent["loss"]], [[13, 5.92, 3.754], [13, 5.92, 3.6928]]
    )
    last = (
        "| 2 | (-4.8, 1.6) | (-10.2, 8.8) | (1.02, -0.88) | (1.62, -1.68) | 3.754 | (-4.8, 1.6) |"
    )
    assert table.markdown().splitlines()[-1].startswith(last)
    assert repr(table).splitlines()[-1].endswith("3.693  0.0612")
    assert table._repr_html_().count("<tr>") == 4


def test_adams_intermediates_give_its_update():
    rate = tw.schedules.cosine(0.1, 8)
    (table,) = tw.view.step_table(valley, [0, 0], tw.Adam(rate, eps=0)).columns
    np.testing.assert_allclose(table["m_hat"][1], table["gradient"][1])
    np.testing.assert_allclose(table["signal/noise"][1], [-1, 1])
    np.testing.assert_allclose(table["update"], -table["lr"][:, None] * table["signal/noise"])


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_every_rules_table_follows_minimize(kind):
    (table,) = tw.view.step_table(valley, [0, 0], kind(0.01), 6).columns
    assert table.keys() >= kind().initial_state().keys()
    np.testing.assert_allclose(
        table["x"][-1], tw.minimize(valley, [0, 0], kind(0.01), max_steps=6).x, 1e-6
    )


def test_a_diverging_table_ends_in_empty_rows():
    table = tw.view.step_table(lambda x: (x**4, 4 * x**3), 9.0, tw.SGD(1.0), 9, jac=True)
    assert repr(table).splitlines()[-1].split() == ["9"]


def test_text_stays_text_in_a_notebook():
    class Odd(tw.SGD):
        def explain(self, s, h):
            return {"<b>|x": h.t}

    table = tw.view.step_table(valley, [0, 0], Odd())
    assert "&lt;b&gt;|x" in table._repr_html_()
    assert r"<b>\|x" in table.markdown()


def test_a_result_fits_a_terminal_and_a_notebook():
    result = tw.minimize(
        lambda x: (x**2).sum(), np.ones((30, 30)), tw.Adam(1), max_steps=2, jac=lambda x: 2 * x
    )
    assert max(map(len, repr(result).splitlines())) <= 88
    assert "max_steps" in result._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.view.step_table(valley, np.zeros(21), "adam"), "at most 20"),
        (lambda: tw.view.step_table(valley, [0, 0], tw.LBFGS()), "first-order"),
        (lambda: tw.view.plot_paths(valley, [0, 0, 0], "adam"), "two numbers"),
        (lambda: tw.view.plot_runs([]), "from 1 to 24"),
        (lambda: tw.view.plot_runs([np.zeros(3)]), "a result or the path"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("view notes.txt", "notes.txt is not a Thalweg trace"),
        ("view absent.jsonl", "No such file"),
        ("view a.jsonl -o a.jsonl", "was not replaced"),
        ("view a.jsonl a.jsonl", "given twice"),
        ("view a.jsonl --names one two", "one name for each"),
        ("lesson -o notes.txt", "was not replaced"),
    ],
)
def test_the_command_explains_a_refusal_and_loses_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    tw.minimize(valley, [0, 0], trace="a.jsonl")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code
    assert message in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(SystemExit):
        main(["lesson", "-o", str(tmp_path / "lesson.html")])
    assert "thalweg[plot]" in capsys.readouterr().err
