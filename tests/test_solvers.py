"""Solvers as state machines, which any driver can answer."""

import numpy as np
import pytest
from scipy.optimize import rosen

import thalweg as tw
from thalweg.asking import Trial
from thalweg.backends.base import Backend
from thalweg.drivers.stages import begin_search
from thalweg.probes.differences import Differences
from thalweg.solver.base import Point
from thalweg.solver.endings import Ending, Remark, Status
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity


def whole_run(x, method):
    landscape = Landscape(x, None, Differences(x.size, None, False))
    value, _ = yield Trial(x, x.copy(), np.inf)
    landscape.notice(value)
    landscape.start_from(value)
    start = Point(x, value, (yield from landscape.gradient(x, value)))
    solver = begin_search(method, start, landscape, Stationarity(landscape, None, None), Backend())
    while not (ending := (yield from solver.verdict()) or (yield from solver.step())):
        pass
    return solver.x, ending


@pytest.mark.parametrize("method", [tw.LBFGS(), tw.LBFGS(4)], ids=repr)
def test_many_can_share_each_call_of_a_vectorised_objective(method):
    starts = np.random.default_rng(0).uniform(-1, 1, (6, 3))
    runs = [whole_run(start.copy(), method) for start in starts]
    asked, ends, calls = dict(enumerate(map(next, runs))), {}, 0
    while asked:
        points = [[a.x] if isinstance(a, Trial) else list(a.points) for a in asked.values()]
        values, calls = iter(rosen(np.concatenate(points).T).tolist()), calls + 1
        for (k, request), own in zip(list(asked.items()), points, strict=True):
            answers = [(next(values), None) for _ in own]
            try:
                asked[k] = runs[k].send(answers[0] if isinstance(request, Trial) else answers)
            except StopIteration as end:
                ends[k] = end.value
                del asked[k]

    alone = [tw.minimize(rosen, start, method) for start in starts]
    assert calls < max(result.nfev for result in alone)
    for k, result in enumerate(alone):
        assert result.success
        assert (ends[k][0].tolist(), ends[k][1].message) == (result.x.tolist(), result.message)


def test_every_ending_has_words_and_a_reason():
    class Ones(dict):
        def __missing__(self, name):
            return 1

    endings = [Ending(status, Ones(), tuple(Remark)) for status in Status]
    assert all(ending.message.count(". ") >= len(Remark) for ending in endings)
    assert {ending.reason for ending in endings} == set(tw.Reason)
