"""The kernels write through addresses, so every way to hold a tensor must give the same result."""

import gc
import weakref

import pytest
import torch
from helpers import assert_close, assert_equal, drive, parameters, twins
from hypothesis import given
from hypothesis import strategies as st

import thalweg.torch as optim

LAYOUTS = {
    "plain": lambda t: t.clone(),
    "reversed axes": lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "rolled axes": lambda t: t.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
    "lazily negated": lambda t: torch._neg_view(-t),
    "lazily conjugated": lambda t: t.conj().resolve_conj().clone().conj(),
}
layouts = st.sampled_from(list(LAYOUTS))


@given(
    st.tuples(*[st.integers(1, 4)] * 3),
    st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    layouts,
    st.lists(layouts, min_size=4, max_size=4),
)
def test_every_layout_gives_the_same_bits(shape, dtype, layout, gradient_layouts):
    (plain,) = parameters(shape, dtype=dtype)
    laid = LAYOUTS[layout](plain.detach().clone())
    optimizers = optim.Adam([plain], 0.1, average=0.5), optim.Adam([laid], 0.1, average=0.5)
    for step, name in enumerate(gradient_layouts):
        drive(optimizers[0], [step])
        laid.grad = LAYOUTS[name](plain.grad)
        optimizers[1].step()
    assert torch.equal(laid, plain)
    assert torch.equal(optimizers[1].state[laid]["average"], optimizers[0].state[plain]["average"])


def test_nothing_outside_a_view_changes(path):
    base = torch.zeros(6, 6)
    view = base[1:5:2, 2:5]
    view.grad = torch.ones(1).expand(2, 3)
    optim.SGD([view], lr=1, **path).step()
    assert (view == -1).all()
    assert base.sum() == -6


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_every_size_around_the_vector_width(dtype, path):
    params = [torch.ones(n, dtype=dtype) for n in (*range(70), 8191, 8192, 8193)]
    for p in params:
        p.grad = torch.ones_like(p)
    optim.SGD(params, lr=0.25, **path).step()
    assert (torch.cat(params) == 0.75).all()


def test_a_step_between_forward_and_backward_is_caught(path):
    (p,) = parameters((3,))
    optimizer = optim.Adam([p], **path)
    drive(optimizer, 2)
    loss = (p * p).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def prune(optimizer, p):
    """As point-cloud trainers do between steps."""
    entry, kept = optimizer.state.pop(p), torch.nn.Parameter(p.detach()[:2].clone())
    optimizer.state[kept] = {k: v[:2] if v.ndim else v for k, v in entry.items()}
    optimizer.param_groups[0]["params"][0] = kept


def move_state(optimizer, p):
    for value in optimizer.state[p].values():
        value.data = value.data.clone()


EDITS = {
    "new data": lambda o, p: setattr(p, "data", p.data + 1),
    "transposed in place": lambda o, p: setattr(p, "data", p.data.t()),
    "shared memory": lambda o, p: p.share_memory_(),
    "state cleared": lambda o, p: o.state.clear(),
    "entry cleared": lambda o, p: o.state[p].clear(),
    "moment replaced": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p).t()),
    "moment zeroed": lambda o, p: o.state[p]["exp_avg"].zero_(),
    "step zeroed": lambda o, p: o.state[p]["step"].zero_(),
    "step replaced": lambda o, p: o.state[p].update(step=torch.tensor(7.0)),
    "state moved": move_state,
    "pruned": prune,
    "parameter dropped": lambda o, p: o.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_between_steps_are_followed(edit, path):
    def run(kind, **options):
        optimizer = kind(parameters((4, 4), (3,)), lr=0.1, **options)
        edit(optimizer, drive(optimizer, 3)[0])
        params = drive(optimizer, range(3, 6))
        return params, float(optimizer.state[params[0]]["step"])

    assert_close(run(optim.Adam, **path), run(torch.optim.Adam))


def test_a_model_may_change_its_dtype(path):
    model = torch.nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters(), **path)
    drive(optimizer, 2)
    moment = optimizer.state[model.weight]["exp_avg"].clone()
    model.double()
    drive(optimizer, 1)
    expected = 0.9 * moment.double() + 0.1 * model.weight.grad
    assert_close(optimizer.state[model.weight]["exp_avg"], expected)


def test_parameters_that_share_memory_are_stepped_in_turn():
    def run(kind):
        (base,) = parameters((200_000,))
        views = base.detach()[:150_000], base.detach()[50_000:], base.detach()
        drive(kind(views, lr=0.1, weight_decay=0.5), 3)
        return base

    assert_close(run(optim.SGD), run(torch.optim.SGD))


def shrink(tensor):
    tensor.data = tensor.data[:2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda o, p: shrink(p.grad), "gradient has shape"),
        (lambda o, p: shrink(p), "has shape"),
        (lambda o, p: o.state[p].update(exp_avg=torch.zeros(2)), "has shape"),
        (lambda o, p: o.state[p].update(exp_avg=3), "must be a tensor"),
        (lambda o, p: p.untyped_storage().resize_(0), "freed"),
        (lambda o, p: p.grad.untyped_storage().resize_(0), "freed"),
        (lambda o, p: p.grad.untyped_storage().resize_(8), "freed"),
        (lambda o, p: o.state[p]["exp_avg"].untyped_storage().resize_(0), "freed"),
    ],
)
def test_tensors_that_do_not_fit_never_reach_a_kernel(damage, message):
    optimizer = optim.Adam(parameters((5,)))
    damage(optimizer, *drive(optimizer, 2))
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()


def test_no_gradient_or_replaced_state_is_kept_alive(path):
    optimizer = optim.Adam(parameters((5,)), **path)
    (p,) = drive(optimizer, 2)
    watched = weakref.ref(p.grad), weakref.ref(optimizer.state[p]["exp_avg"])
    optimizer.zero_grad()
    optimizer.state[p]["exp_avg"] = torch.zeros_like(p)
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_frozen_parameters_get_no_state_until_they_thaw():
    a, b = parameters((3,), (3,))
    count = torch.nn.Parameter(torch.tensor([1]), requires_grad=False)
    optimizer = optim.AdamW([a, b, count], average=0.5)
    before = twins([b])
    drive(optimizer, 2, [a])
    assert list(optimizer.state) == [a]
    assert_equal([b], before)
    drive(optimizer, 1, [a, b])
    assert [optimizer.state[p]["step"] for p in (a, b)] == [3, 1]


SPARSE = {
    "SparseAdam": {},
    "Adagrad": {"lr_decay": 0.1},
    "SGD": {"maximize": True},
    "SGD with momentum": {"momentum": 0.9},
}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients(name, is_transposed, path):
    def run(module, **options):
        (table,) = parameters((20, 3))
        if is_transposed:
            table.data = table.data.t().contiguous().t()
        optimizer = getattr(module, name.split()[0])([table], lr=0.1, **SPARSE[name], **options)
        generator, iterates = torch.Generator().manual_seed(0), []
        for count in (6, 30, 0, 4, 5):
            optimizer.zero_grad()
            rows = torch.randint(20, (count,), generator=generator)
            torch.nn.functional.embedding(rows, table, sparse=True).sin().sum().backward()
            optimizer.step()
            iterates.append(table.detach().clone())
        return table, optimizer, torch.stack(iterates).mean(0)

    ours, optimizer, mean = run(optim, average="mean", **path)
    assert_close(ours, run(torch.optim)[0])
    assert_close(optimizer.state[ours]["average"], mean)


def test_adam_takes_a_sparse_gradient_as_the_dense_one(path):
    a, b = parameters((4, 3)) + parameters((4, 3))
    optimizer = optim.Adam([a, b], **path)
    drive(optimizer, 1)
    b.data.copy_(a)
    optimizer.state[b] = {key: value.clone() for key, value in optimizer.state[a].items()}
    a.grad = a.grad.relu()
    b.grad = a.grad.to_sparse()
    optimizer.step()
    assert_equal(a, b)


def test_a_sparse_index_out_of_range_is_refused(path):
    p = torch.zeros(4, 2)
    p.grad = torch.sparse_coo_tensor([[1, 9]], torch.ones(2, 2), (4, 2), check_invariants=False)
    with pytest.raises(IndexError, match=r"outside its shape|index 9, but there are 4"):
        optim.SparseAdam([p], **path).step()


def test_a_sparse_gradient_that_only_claims_distinct_rows_is_summed():
    (p,) = parameters((2, 3))
    indices, values = torch.zeros(1, 99_999, dtype=torch.long), p.new_ones(99_999, 3)
    p.grad = torch.sparse_coo_tensor(
        indices, values, p.shape, is_coalesced=True, check_invariants=False
    )
    expected = p.detach() - torch.tensor([[99_999], [0]])
    optim.SGD([p], lr=1).step()
    assert torch.equal(p, expected)


def test_a_parameter_in_new_memory_keeps_its_plan():
    def run(kind):
        optimizer, plans = kind(params := parameters(), 0.1), []
        for step in range(6):
            drive(optimizer, [step])
            plans.append(getattr(optimizer, "_plan", None))
            if step != 2:
                params[0].data = params[0].clamp(-0.5, 0.5)
        assert plans[0] is plans[-1]
        return params

    assert_close(run(optim.Adam), run(torch.optim.Adam))


def test_parameters_that_come_to_share_memory_are_stepped_in_turn():
    def run(kind):
        optimizer = kind(params := parameters(200_000, 200_000), lr=0.1, weight_decay=0.5)
        drive(optimizer, 2)
        params[1].data = params[0].data
        return drive(optimizer, 3)

    assert_close(run(optim.SGD), run(torch.optim.SGD))
