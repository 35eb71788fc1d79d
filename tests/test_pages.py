"""Rules printed as JavaScript give Python's numbers."""

import browsing
import numpy as np
import operations
import pytest

import thalweg as tw
from thalweg.rules import ELEMENTWISE
from thalweg.view.javascript import rule_source

browser, page = browsing.browser, browsing.page


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_every_rule_runs_as_javascript(kind, page):
    rule = kind(0.1) if kind is tw.Rprop else kind(0.1, weight_decay=0.1)
    gradients = np.random.default_rng(0).normal(size=9).tolist()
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
