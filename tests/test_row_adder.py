"""Sums of a sparse gradient's rows, against `np.add.at`, compiled and not."""

import numpy as np
import pytest

from thalweg.kernels import rows
from thalweg.kernels.native.team import enlist

LENGTH, WIDTH = 3000, 70


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("kept", [None, [5, 2999]])
def test_sums_are_exact_as_gradients_grow_and_shrink(dtype, kept, monkeypatch):
    rng, seen = np.random.default_rng(0), set(kept or ())
    add = rows.RowAdder("g", LENGTH, WIDTH, dtype, enlist, True, kept and np.array(kept))
    for turn, count in enumerate([0, 1, 3, 40, 40, 7, 900, 0, 9000, 9000, 2, 30]):
        indices = rng.zipf(1.2, count) % (2 * LENGTH) - LENGTH
        values = rng.standard_normal((count, WIDTH)).astype(dtype)
        expected = np.zeros((LENGTH, WIDTH), dtype)
        np.add.at(expected, indices, values)
        with monkeypatch.context() as patch:
            if turn % 3 == 1:  # as when the compiler is still at work
                patch.setattr(rows.ROUTINES, "compiled", lambda: None)
            with pytest.raises(IndexError, match="index 3000, but there are 3000"):
                add(np.array([0, LENGTH]), np.ones((2, WIDTH), dtype))
            found, sums = add(indices, values)
        seen = set(indices % LENGTH) | (seen if kept else set())
        assert sorted(found) == sorted(seen)
        assert np.array_equal(sums, expected[found])
