"""The GPU kernel without a GPU: run by Triton's interpreter, and compiled for two architectures."""

import json

import pytest
import torch
from helpers import Everything, Operations, assert_close, assert_equal, drive, parameters, twins

import thalweg as tw
import thalweg.torch as optim
from benchmarks.gpu import DTYPES, RULES, run

pytest.importorskip("triton")
from thalweg.backends.torch.steps.device_plan import DevicePlan
from thalweg.kernels.triton.passes import BLOCK

# The interpreter computes masked elements too.
pytestmark = pytest.mark.filterwarnings("ignore:(divide by zero|invalid value|overflow) enc")

SIZES = 0, 1, BLOCK.value - 1, BLOCK.value, BLOCK.value + 1, 300


@pytest.fixture(autouse=True)
def _fused_means_triton(monkeypatch):
    monkeypatch.setattr("thalweg.backends.torch.tensors.is_on_gpu", lambda _: True)


def test_what_selects_the_kernel():
    for options in ({}, {"fused": True}, {"capturable": True}):
        drive(optimizer := optim.SGD(parameters((2,)), **options), 1)
        assert isinstance(optimizer._plan, DevicePlan) == bool(options)


CASES = [(name, torch.float32) for name in [*RULES, "a user's"]]
CASES += [
    (name, dtype) for name in ("AdamW", "a user's") for dtype in DTYPES if dtype.itemsize != 4
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_cpus_result(name, dtype):
    rule = RULES.get(name, Everything())
    settings = {"sizes": SIZES, "steps": 6 if name == "RAdam" else 3}
    theirs = run(rule, "cpu", dtype, **settings)
    ours = run(rule, "cpu", dtype, fused=True, **settings)
    # In half precision that is the same bits, and so the same random rounding.
    assert_close(ours, theirs, 1e-13 if dtype == torch.float64 else 5e-7)


def test_bfloat16_state_has_the_cpus_bits():
    rule, settings = tw.Adam(0.1, state_dtype="bfloat16"), {"sizes": SIZES, "steps": 3}
    ours = run(rule, "cpu", torch.float32, fused=True, **settings)
    assert_equal(ours, run(rule, "cpu", torch.float32, **settings))


def test_8_bit_state_has_the_cpus_bits():
    rule, settings = tw.Adam(0.1, state_dtype="int8"), {"sizes": SIZES, "steps": 3}
    ours = run(rule, "cpu", torch.float32, fused=True, **settings)
    assert_equal(ours, run(rule, "cpu", torch.float32, **settings))


def test_groups_layouts_and_sparse_gradients():
    def train(**options):
        a, b = parameters((4, 6), (3,))
        (c,), (d,) = parameters((5,), dtype=torch.complex128), parameters((2,), dtype=torch.float32)
        groups = [
            {"params": [a.detach()[:, ::2], d], "average": 0.5},
            {"params": [b], "max_grad_norm": None, "maximize": True},
            {"params": [c], "max_grad_norm": 0.1, "lr": tw.schedules.cosine(0.5, 5)},
        ]
        optimizer = optim.SGD(groups, 0.1, max_grad_norm=1.0, **options)
        drive(optimizer, 3, missing=True)
        b.grad = torch.tensor([0, 2.0, 0]).double().to_sparse()
        optimizer.step()
        return a, b, c, d, optimizer.state[d]["average"]

    assert_close(train(fused=True), train(), 1e-6)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e300)])
def test_a_huge_gradient_is_clipped(dtype, size):
    p = torch.zeros(4, dtype=dtype)
    p.grad = torch.full_like(p, size)
    optim.SGD([p], 1, max_grad_norm=1.0, fused=True).step()
    assert_close(p, torch.full_like(p, -0.5), 1e-6)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e21])
def test_a_bad_gradient_is_skipped_at_once_and_reported_later(bad):
    def make():
        a, b = parameters((3,), (1030,), dtype=torch.float32)
        return optim.Adam([{"params": a}, {"params": b}], average=0.5, fused=True)

    optimizer = make()
    a, b = drive(optimizer, 1)
    a.grad, b.grad[-1] = None, bad
    optimizer.step()
    with pytest.warns(tw.SkippedStepWarning, match="shortly before step 2") as seen:
        drive(optimizer, [1])
    assert (seen[0].filename.endswith("helpers.py"), optimizer.skipped) == (True, 1)
    assert_equal([a, b], drive(unbroken := make(), 2))
    assert_equal(optimizer.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.filterwarnings("ignore::thalweg.SkippedStepWarning")
@pytest.mark.parametrize(("policy", "patience"), [("skip", 10), ("raise", 1)])
def test_errors_come_a_step_late(policy, patience):
    p = torch.zeros(2)
    p.grad = torch.tensor([1, torch.nan])
    optimizer = optim.SGD([p], nonfinite=policy, fused=True)
    for _ in range(patience):
        optimizer.step()
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert not p.any()
    optim.SGD([p], nonfinite="allow", fused=True).step()
    assert p[1].isnan()


def test_the_host_reads_nothing_and_sends_only_what_changed():
    rate, scaler = torch.tensor(0.1), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    ours, theirs = (parameters((4,), dtype=torch.float32) for _ in range(2))
    optimizer = optim.Adam(ours, rate, max_grad_norm=1.0, fused=True)
    reference, its_scaler = (
        optim.Adam(theirs, max_grad_norm=1.0),
        torch.amp.GradScaler("cpu", 2.0**126),
    )

    def train(optimizer, scaler):
        (p,) = optimizer.param_groups[0]["params"]
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(((p - 3) ** 2).sum()).backward()
        with Operations() as seen:
            scaler.step(optimizer)
        scaler.update()
        return seen.calls

    for step in range(6):
        reference.param_groups[0]["lr"] = rate.fill_(0.1 / (1 + step)).item()
        calls, waiting = train(optimizer, scaler), train(reference, its_scaler)
    assert "_local_scalar_dense" in dict(waiting)
    assert "_local_scalar_dense" not in dict(calls)
    table = optimizer._plan.lanes[0].mirror.tensor
    assert not any(args[0] is table for name, args in calls if name == "copy_")
    assert 0 < optimizer.state[ours[0]]["step"] == reference.state[theirs[0]]["step"] < 6
    assert optimizer.skipped == 0
    assert_close(ours, theirs, 1e-6)


@pytest.mark.parametrize("legs", [(True, False), (False, True), (True, True)])
def test_a_state_moves_between_the_cpu_and_the_kernel(legs):
    def make(params, fused):
        return optim.NAdam(params, tw.schedules.cosine(0.1, 9), average=0.8, fused=fused)

    first, unbroken = make(parameters((5,)), legs[0]), make(parameters((5,)), False)
    second = make(twins(drive(first, 2)), legs[1])
    second.load_state_dict(first.state_dict())
    assert_close(drive(second, range(2, 4)), drive(unbroken, 4))
    assert_close(second.state_dict()["state"], unbroken.state_dict()["state"])


def test_offsets_have_64_bits():
    p, far = torch.zeros(5), 2**33
    p.grad = torch.ones(5)
    optimizer = optim.SGD([p], 1, fused=True)
    optimizer.step()
    # As if these were the last five elements of a very long tensor.
    (lane,) = optimizer._plan.lanes
    lane._blocks[0, 1] = far // BLOCK.value
    lane.mirror.tensor[0, 0] += far
    lane.mirror.tensor[0, -2:] -= 4 * far
    optimizer.step()
    assert (p == -2).all()


def test_a_graph_sends_its_own_table_and_refuses_what_it_would_freeze(monkeypatch):
    plain, scheduled, new = (
        optim.SGD(parameters((2,)), rate, fused=True) for rate in (0.1, lambda _: 0.1, 0.1)
    )
    drive(plain, 1)
    drive(scheduled, 1)
    for module in ("backends.torch.steps.device_plan", "torch.rule_optimizer"):
        monkeypatch.setattr(f"thalweg.{module}.is_capturing", lambda _: True)
    with Operations() as seen:
        plain.step()
    table = plain._plan.lanes[0].mirror.tensor
    assert any(args[0] is table for name, args in seen.calls if name == "copy_")
    with pytest.raises(RuntimeError, match="freeze a schedule"):
        scheduled.step()
    with pytest.raises(RuntimeError, match="only after one with the same"):
        drive(new, 1)


COMPILE = """
    import json, re, sys, torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver, jit
    sys.path[:0] = {paths}
    import thalweg as tw, thalweg.torch as optim
    from thalweg.backends.torch import tensors
    from benchmarks.gpu import DTYPES, RULES
    from helpers import Everything, drive, parameters

    class AbsentCard:
        get_current_device = get_current_stream = lambda *_: 0
        get_current_target = lambda _: GPUTarget("cuda", {architecture}, 32)

    def compile_only(kernel, *args, warmup, launch=jit.JITFunction.run, **options):
        made[kernel.__name__] = launch(kernel, *args, warmup=True, **options)

    driver.set_active(AbsentCard())
    jit.JITFunction.run, tensors.is_on_gpu = compile_only, lambda _: True
    cases = [(rule, torch.float32) for rule in RULES.values()]
    cases += [(rule, dtype) for rule in (RULES["AdamW"], Everything()) for dtype in DTYPES]
    for rule, dtype in [*cases, (tw.Adam(state_dtype="bfloat16"), torch.float32)]:
        optimizer, made = optim.RuleOptimizer(parameters((3,), dtype=dtype), rule, fused=True), {{}}
        drive(optimizer, 1)
        first, optimizer.param_groups[0]["lr"] = dict(made), 0.123
        drive(optimizer, 1)
        assert made == first and len(made) == 4 and all(k.asm["cubin"] for k in made.values())
        code = made["update"].asm["ptx"]
        print(json.dumps(re.findall(r"sm_..|...global.v..b..|\\w+.(?:approx|full)", code)))
"""


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_rule_compiles_once_with_wide_loads(architecture, python, tmp_path, request):
    paths = [str(request.config.rootpath), str(request.path.parent)]
    script = COMPILE.format(paths=paths, architecture=architecture)
    lines = python(script, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path).splitlines()
    assert len(lines) == len(RULES) + 9
    for found in map(set, map(json.loads, lines)):
        assert f"sm_{architecture}" in found
        assert found & {"ld.global.v4.b32", "ld.global.v2.b64"}
        assert found & {"st.global.v4.b32", "st.global.v2.b64"}
        assert not found & {"div.full", "div.approx", "sqrt.approx"}
