"""The bytes that a step by `_foreach` operations moves and holds, counted on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import thalweg.torch as optim
from benchmarks.timing import row, table


class Traffic(TorchDispatchMode):
    """`moved` counts each operand as read once, and each result as written. `peak` is the most
    that temporaries held at one time."""

    def __init__(self):
        super().__init__()
        self.moved = self.peak = self._held = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found, name = function(*args, **(kwargs or {})), function.__name__.split(".")[0]
        if function.is_view:
            return found
        out = (kwargs or {}).get("out")
        written = _tensors(args[0] if name.endswith("_") else found)
        if "empty" not in name:
            read = _tensors(args[1:] if name.endswith("copy_") else args)
            # Reading every other element fetches them all.
            self.moved += sum(t.nbytes * (2 if t.stride()[-1:] == (2,) else 1) for t in read)
            self.moved += sum(t.nbytes for t in written)
        for tensor in written if out is None and not name.endswith("_") else ():
            self._hold(size := tensor.untyped_storage().nbytes())
            weakref.finalize(tensor.untyped_storage(), self._hold, -size)
        return found

    def _hold(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def counted(kind, dtype, **options):
    params = [torch.ones(shape, dtype=dtype) for shape in [(40_000, 1000), *[(1000, 2500)] * 24]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = kind(params, foreach=True, **options)
    optimizer.step()
    with Traffic() as seen:
        optimizer.step()
    return f"{seen.peak / 1e8:.1f}", f"{seen.moved / 1e8:.0f}"


def main():
    header = "Weights", "Temporaries", "Moved", "torch's temporaries", "torch's moved"
    table("AdamW on 1e8 parameters by `_foreach`, in bytes for each", *header)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        ours, theirs = counted(optim.AdamW, dtype, fused=False), counted(torch.optim.AdamW, dtype)
        row(str(dtype).removeprefix("torch."), *ours, *theirs)
