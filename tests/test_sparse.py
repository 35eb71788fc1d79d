import copy

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import thalweg as tw


def batches(steps=12, shape=(9, 2, 3)):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        indices = rng.integers(-shape[0], shape[0], rng.integers(5))
        yield indices, rng.standard_normal((len(indices), *shape[1:]))


def dense(indices, rows, shape=(9, 2, 3)):
    g = np.zeros(shape)
    np.add.at(g, indices, rows)
    return g


def test_lazy_adam_is_torchs_sparse_adam():
    torch = pytest.importorskip("torch")
    x, tensor = np.zeros((9, 2, 3)), torch.zeros(9, 2, 3, dtype=torch.float64)
    # The two put eps on different sides of the bias correction.
    ours, theirs = tw.Optimizer(x, tw.Adam(eps=0)), torch.optim.SparseAdam([tensor], eps=1e-300)
    for indices, rows in batches():
        if len(indices):
            ours.step((indices, rows))
            tensor.grad = torch.tensor(dense(indices, rows)).to_sparse(1)
            theirs.step()
    np.testing.assert_allclose(x, tensor, atol=1e-15)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((9, 2, 3)),
        lambda: np.zeros((9, 2, 3), order="F"),
        lambda: np.zeros((2, 9, 3), complex).transpose(1, 0, 2),
        lambda: np.zeros((18, 2, 3))[::-2],
    ],
)
@pytest.mark.parametrize("average", ["mean", 0.8])
def test_adagrad_and_its_average_equal_the_dense_ones_in_any_layout(make, average):
    method = tw.Adagrad(0.1, average=average, max_grad_norm=2)
    lazy, full = tw.Optimizer(make(), method), tw.Optimizer(np.zeros((9, 2, 3)), method)
    for step, batch in enumerate(batches()):
        lazy.step(dense(*batch) if step == 6 else batch)
        full.step(dense(*batch))
        np.testing.assert_allclose(lazy.params, full.params, atol=1e-14)
        np.testing.assert_allclose(lazy.averaged, full.averaged, atol=1e-14)
        if step == 3:
            lazy = copy.deepcopy(lazy)


def test_the_average_of_an_array_without_a_gradient_keeps_up():
    optimizer = tw.Optimizer([np.zeros(()), np.zeros(1)], tw.SGD(1, average="mean"))
    for first in (1.0, 1.0, None, None):
        optimizer.step([first, np.ones(1)])
    assert optimizer.averaged == pytest.approx([-7 / 4, -10 / 4])


@pytest.mark.parametrize("form", ["csr_array", "csc_matrix", "coo_array", "lil_array"])
def test_scipy_arrays_touch_only_rows_with_entries(form):
    x = np.ones((4, 2))
    g = getattr(scipy.sparse, form)(np.array([[0, 0], [1.0, 0], [0, 0], [2, 3]]))
    tw.Optimizer(x, tw.SGD(1, weight_decay=1)).step(g)
    np.testing.assert_array_equal(x, [[1, 1], [-1, 0], [1, 1], [-2, -3]])


@pytest.mark.parametrize(
    "g",
    [
        scipy.sparse.csr_matrix([[0, 2.0, 0]]),
        scipy.sparse.csc_array([[0], [2.0], [0]]),
        scipy.sparse.coo_array(([1, 1], ([1, 1],)), shape=(3,)),
        ([[1], [1]], [[1], [1]]),
        (1, 2.0),
    ],
)
def test_forms_of_a_sparse_vector(g):
    x = np.zeros(3)
    tw.Optimizer(x, tw.SGD(1)).step(g)
    np.testing.assert_array_equal(x, [0, -2, 0])


def test_a_pair_of_numbers_is_dense_for_two_parameters():
    x = np.zeros(2)
    tw.Optimizer(x, tw.SGD(1)).step((1, 2))
    np.testing.assert_array_equal(x, [-1, -2])


def test_many_rows_are_shared_among_threads(set_threads):
    set_threads(3)
    x, indices = np.zeros((50_000, 7)), np.random.default_rng(0).permutation(50_000)[:30_000]
    rows = np.repeat(indices[:, None], 7, axis=1)
    tw.Optimizer(x, tw.SGD(1)).step((indices, rows))
    np.testing.assert_array_equal(x, -dense(indices, rows, x.shape))


@pytest.mark.parametrize(
    ("g", "message"),
    [
        (([3], [[1, 1]]), "row index 3, but there are 3 rows"),
        (([-4], [[1, 1]]), "row index -4"),
        ((np.array([2**64 - 1], "u8"), [[1, 1]]), "row index 1844"),
        (([0.0], [[1, 1]]), "must be integers"),
        (([0], [[1, 1, 1]]), r"must have shape \(1, 2\)"),
        (scipy.sparse.eye_array(3), r"must have shape \(3, 2\)"),
    ],
)
def test_bad_rows_are_named(g, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        tw.Optimizer(np.zeros((3, 2)), tw.Adam()).step(g)


@given(
    st.lists(st.integers(-40, 39), max_size=99),
    st.sampled_from(["i1", ">i8", "u8"]),
    st.sampled_from(["f2", "f4", ">f4", "f8", "g", "i1", "c8", ">c16"]),
    st.integers(0, 19),
)
def test_repeated_rows_add_up_in_any_type(indices, index_type, value_type, width):
    indices = (np.array(indices) % 40 if index_type == "u8" else np.array(indices)).astype(
        index_type
    )
    values = np.random.default_rng(0).integers(100, size=(width, len(indices))).astype(value_type).T
    x, expected = np.zeros((2, 40, width), complex)
    np.subtract.at(expected, indices.astype(int), values.astype(complex))
    tw.Optimizer(x, tw.SGD(1)).step((indices, values))
    assert np.array_equal(x, expected)


def test_an_unsigned_index_does_not_wrap_around():
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        tw.Optimizer(np.zeros(5), "sgd").step((np.array([2**64 - 1], "u8"), [1.0]))
