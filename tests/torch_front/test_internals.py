"""torch's private names: all are there in this release, and another can do without any of them."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import Everything, assert_close, drive, parameters, twins

import thalweg.torch as optim
from thalweg.backends.torch import internals, tensors
from thalweg.backends.torch.steps import binder, table_lane
from thalweg.torch import ranks

PACKAGE = Path(optim.__file__).parents[1]

WORK = """
import torch, thalweg.torch as optim
from thalweg.backends.torch import internals

{}
import importlib, sys
fronts = "thalweg.torch", "thalweg.backends.torch.internals"
for name in [name for name in sys.modules if name.startswith((fronts[0], "thalweg.backends"))]:
    del sys.modules[name]
optim, internals = map(importlib.import_module, fronts)

x, table, calls = torch.ones(3, requires_grad=True), torch.ones(4, 2, requires_grad=True), []
search = optim.LBFGS([x, table])
search.register_step_post_hook(lambda *_: calls.append(1))
search.step(lambda: (search.zero_grad(), (loss := x @ x + table.pow(2).sum()).backward(), loss)[2])
table.grad = torch.sparse_coo_tensor([[1, 1]], torch.ones(2, 2), (4, 2), check_invariants=True)
optim.SparseAdam([table], 0.5).step()
ends = round(x.abs().max().item(), 5), round(table.sum().item(), 5)
print(*ends, calls, sorted(internals.missing))
"""


def test_only_one_file_names_them():
    private = re.compile(r"(torch[\w.]*|host|tensor|grad|param)\._[A-Za-z]|_foreach_\w|_getframe")
    files = [*PACKAGE.glob("**/torch/**/*.py"), *PACKAGE.glob("kernels/**/*.py")]
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == ["internals.py"]


def test_this_release_has_them_all(python):
    assert python(WORK.format("")) == "0.0 -1.0 [1] []"
    drive(optim.RuleOptimizer(parameters(), Everything(), foreach=True, fused=False), 2)
    assert not internals.is_watched(optim.SGD(parameters()))
    assert not internals.missing


def test_a_release_without_them_gives_the_same(python):
    removal = """
del torch._utils._flatten_dense_tensors, torch._utils._unflatten_dense_tensors
del torch._foreach_copy_, torch._C._autograd._profiler_enabled
"""
    printed = python(WORK.format(removal))
    assert printed.startswith("0.0 -1.0 [1] ")
    assert printed.count("'") == 2 * 4


@pytest.mark.parametrize("rule", [Everything(), optim.Adam(parameters())._rule, "adamax"])
def test_steps_need_no_foreach_operation(rule, monkeypatch):
    def steps(params):
        options = {"foreach": True, "fused": False, "max_grad_norm": 1}
        return drive(optim.RuleOptimizer(params, rule, **options), 4)

    expected = steps(twins(params := parameters()))
    monkeypatch.setattr(internals, "_find", lambda _, otherwise: otherwise)
    for module in ("foreach", "tensor_lane"):
        monkeypatch.setattr(
            f"thalweg.backends.torch.steps.{module}.foreach", internals.foreach.__wrapped__
        )
    assert_close(steps(params), expected)


def test_sparse_entries_need_no_private_method(monkeypatch):
    monkeypatch.setattr(internals, "_INDICES", None)
    sparse = torch.sparse_coo_tensor([[2, 2]], [1.0, 3.0], (3,), check_invariants=True)
    assert [part.tolist() for part in internals.entries(sparse)] == [[[2]], [4.0]]


@pytest.mark.native
@pytest.mark.skipif(sys.platform == "win32", reason="C++ names are mangled otherwise there")
def test_the_fast_paths_are_taken(monkeypatch):
    assert binder.ROUTINES.wait()
    drive(optimizer := optim.Adam(parameters()), 1)
    monkeypatch.setattr(table_lane.TableLane, "_take_with_care", None)
    drive(optimizer, 2)
    assert sys.platform != "linux" or tensors.enlist.__name__ == "enlist_host"


@pytest.mark.parametrize("why", ["IS_TESTED", "may_borrow"])
def test_no_mangled_name_is_called_on_an_untested_release_or_without_the_gil(why, monkeypatch):
    expected = drive(optim.Adam(twins(params := parameters())), 3)
    monkeypatch.setattr(binder, why, {"IS_TESTED": False, "may_borrow": lambda: False}[why])
    monkeypatch.setattr(table_lane, "TensorBinder", None)
    assert_close(drive(optim.Adam(params), 3), expected, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
class TestZeRO:
    @pytest.fixture
    def wrapped(self, tmp_path, monkeypatch):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if sys.platform != "win32":
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
        yield ZeroRedundancyOptimizer(parameters(), optim.Adam, lr=0.1)
        dist.destroy_process_group()

    def test_its_group_is_found_and_no_hook_stays(self, wrapped):
        drive(other := optim.Adam(parameters()), 1)
        drive(wrapped, 1)
        assert wrapped.optim._partition.spread == (dist.group.WORLD,)
        assert other._partition.spread == ()
        assert not internals.is_watched(other)

    def test_one_that_hides_its_group_is_refused(self, wrapped):
        del wrapped.process_group
        with pytest.raises(RuntimeError, match="process_group="):
            drive(wrapped, 1)
        ranks.group_of(wrapped.optim)
