"""Every rule beside torch's fastest, with ordinary moments and with ones that have decayed away;
then row-sparse gradients."""

import numpy as np

from benchmarks.timing import duration, in_turn, row, seconds_a_call, table

SIZE = 300_000
RULES = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {},
    "RMSprop": {"centered": True, "momentum": 0.9},
    "Adadelta": {},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "Lion": {},
}
FUSED_IN_TORCH = ("SGD", "Adagrad", "Adam", "AdamW")
TABLES, WIDTH, TOUCHED = (10_000, 1_000_000), 64, 2000


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def ours():
    import thalweg as tw

    times = {}
    for name, options in RULES.items():
        optimizer, g = tw.Optimizer(_noise(SIZE), getattr(tw, name)(**options)), _noise(SIZE)
        times[name] = seconds_a_call(lambda o=optimizer, g=g: o.step(g), 0.1)
        # Moments just above the subnormal range, and then no gradient to hold them there.
        saved = optimizer.state_dict()
        for moment in saved["state"]["params"].values():
            if isinstance(moment, np.ndarray):
                moment.fill(1.2e-38)
        optimizer.load_state_dict(saved)
        g.fill(0)
        times[f"{name} decayed"] = seconds_a_call(lambda o=optimizer, g=g: o.step(g), 0.1)
    return times


def torch_fastest():
    import torch

    times = {}
    for name, options in RULES.items():
        if hasattr(torch.optim, name):
            x = torch.from_numpy(_noise(SIZE))
            x.grad = x.clone()
            modes = [{}, {"foreach": True}] + [{"fused": True}] * (name in FUSED_IN_TORCH)
            steps = (getattr(torch.optim, name)([x], **options, **mode).step for mode in modes)
            times[name] = min(seconds_a_call(step, 0.1) for step in steps)
    return times


def _batch(rows):
    return np.random.default_rng(0).integers(rows, size=TOUCHED), _noise(TOUCHED, WIDTH)


def ours_sparse():
    import thalweg as tw

    def time(rows):
        optimizer, batch = tw.Optimizer(_noise(rows, WIDTH), tw.Adam()), _batch(rows)
        return seconds_a_call(lambda: optimizer.step(batch))

    return {str(rows): time(rows) for rows in TABLES}


def torch_sparse():
    import torch

    def time(rows):
        x, (indices, values) = torch.from_numpy(_noise(rows, WIDTH)), _batch(rows)
        x.grad = torch.sparse_coo_tensor(indices[None], values, x.shape, check_invariants=False)
        return seconds_a_call(torch.optim.SparseAdam([x]).step)

    return {str(rows): time(rows) for rows in TABLES}


def main():
    own, peer = in_turn({"ours": (ours,), "torch": (torch_fastest,)}).values()
    header = ("Rule", "Thalweg", "with decayed moments", "torch's fastest", "Ratio")
    table(f"A step of each rule, on {SIZE:,} float32 values", *header)
    for name, options in RULES.items():
        beside = (
            (duration(peer[name]), f"{peer[name] / own[name]:.1f}") if name in peer else ("", "")
        )
        label = ", ".join([name, *options])
        row(label, duration(own[name]), duration(own[f"{name} decayed"]), *beside)

    own, peer = in_turn({"ours": (ours_sparse,), "torch": (torch_sparse,)}).values()
    title = f"A sparse Adam step, on {TOUCHED:,} rows of {WIDTH} float32 values"
    table(title, "Rows in the table", "Thalweg", "torch's SparseAdam", "Ratio")
    for rows in map(str, TABLES):
        row(
            f"{int(rows):,}",
            duration(own[rows]),
            duration(peer[rows]),
            f"{peer[rows] / own[rows]:.1f}",
        )
