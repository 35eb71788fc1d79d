"""Each scenario runs on two ranks, and in one process for reference. See test_distributed.py."""

import datetime
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import thalweg as tw
import thalweg.torch as optim

SETTINGS = {"lr": tw.schedules.cosine(0.05, 12), "max_grad_norm": 0.05, "average": 0.7}


class Job:
    """A small fit, with its data split between the ranks unless `kind` is "alone"."""

    def __init__(self, kind, folder=None):
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
        self.kind, self.folder, self.model = kind, folder, torch.nn.Sequential(*layers).double()
        x = torch.randn(16, 3, dtype=torch.float64)
        self.x = x if kind == "alone" else x.chunk(2)[dist.get_rank()]
        self.forward = self.model
        if kind in ("ddp", "zero"):
            self.forward = DistributedDataParallel(self.model)
        if kind in ("fsdp", "partly sharded"):
            ignored = {layers[0].bias} if kind == "partly sharded" else None
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)), ignored_params=ignored)
        if kind == "partly sharded":  # nothing would average the bias's gradient
            self.x = x
        self.params = list(self.model.parameters())
        self.options = {"process_group": dist.group.WORLD} if kind == "by hand" else {}

    def loss(self):
        return (self.forward(self.x) - self.x.sum(1, keepdim=True).sin()).square().mean()

    def closure(self):
        self.model.zero_grad()
        loss = self.loss()
        loss.backward()
        return loss

    def adam(self, **settings):
        if self.kind == "zero":
            return ZeroRedundancyOptimizer(self.params, optim.AdamW, **settings)
        return optim.AdamW(self.params, **settings)

    def state(self, optimizer):
        model, state = get_state_dict(self.model, optimizer)
        return {"model_state_dict": model, "optim_state_dict": state}

    def weights(self):
        wholes = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in self.params)
        return torch.cat([p.detach().flatten() for p in wholes])


def clipped_adam(job, **path):
    optimizer = job.adam(**SETTINGS, **path)
    for _ in range(8):
        optimizer.step(job.closure)
    return job.weights()


def clipped_adam_by_tensor_operations(job):
    return clipped_adam(job, foreach=True, fused=False)


def bad_element_and_clipping_by_triton(job):
    with (
        mock.patch("thalweg.backends.torch.tensors.is_on_gpu", return_value=job.kind != "alone"),
        warnings.catch_warnings(action="ignore"),
    ):
        optimizer = job.adam(lr=0.05, max_grad_norm=0.05, fused=True)
        for step in range(4):
            job.closure()
            if step == 1:
                spoil(job)
            optimizer.step()
        assert getattr(optimizer, "optim", optimizer).skipped == 1
    return job.weights()


def spoil(job):
    grad = job.params[2].grad  # of one row, so that the second rank's shard is empty
    (grad.to_local() if hasattr(grad, "to_local") else grad)[:, 0] = torch.nan


def one_bad_element(job):
    optimizer = job.adam(lr=0.05)
    for step in range(4):
        job.closure()
        if step == 1:
            spoil(job)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            optimizer.step()
        assert sum(w.category is tw.SkippedStepWarning for w in seen) == (step == 1)
    return job.weights()


def resumed(job):
    optimizer = job.adam(**SETTINGS)
    for _ in range(4):
        optimizer.step(job.closure)
    if job.kind == "zero":
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        optimizer = job.adam(**SETTINGS)
        optimizer.load_state_dict(saved[0])
    elif job.kind != "alone":
        place = job.folder / f"checkpoint of {job.kind}"
        checkpoint.save(job.state(optimizer), checkpoint_id=place)
        job = Job(job.kind)
        optimizer = job.adam(**SETTINGS)
        saved = job.state(optimizer)
        checkpoint.load(saved, checkpoint_id=place)
        set_state_dict(job.model, optimizer, **saved)
    for _ in range(4):
        optimizer.step(job.closure)
    if job.kind == "zero":  # each rank averages its own parameters, and has no way to send them
        return job.weights()
    iterate = job.weights()
    with optimizer.averaged():
        return torch.cat([iterate, job.weights()])


def successors(job):
    """Each goes through a checkpoint. Rounding would choose SOAP's axes on the longer side."""
    found = []
    for name in ("Muon", "SOAP", "Adafactor", "ScheduleFreeAdamW"):
        settings = {"precondition_frequency": 2, "max_precond_dim": 3} if name == "SOAP" else {}
        found.append(restarted(job, getattr(optim, name), **settings))
    return torch.cat(found)


def in_8_bits(job):
    """Blocks follow the shards, so the rounding differs from one process's."""
    broken, unbroken = (restarted(job, optim.AdamW, stops, state_dtype="int8") for stops in (1, 0))
    assert torch.equal(broken, unbroken)
    torch.testing.assert_close(broken, exact := restarted(job, optim.AdamW), atol=0.01, rtol=0)
    return exact


def restarted(first, kind, stops=1, **settings):
    job = Job(first.kind)
    optimizer = kind(job.params, lr=0.01, **settings)
    for step in range(6):
        if step == 3 and stops and job.kind != "alone":
            place = first.folder / f"{kind.__name__} {len(settings)} of {job.kind}"
            checkpoint.save(job.state(optimizer), checkpoint_id=place)
            job = Job(job.kind)
            optimizer = kind(job.params, lr=0.01, **settings)
            checkpoint.load(saved := job.state(optimizer), checkpoint_id=place)
            set_state_dict(job.model, optimizer, **saved)
        optimizer.step(job.closure)
    return job.weights()


def lbfgs(job, bounds=None):
    saved = None
    for _ in range(3):
        optimizer = optim.LBFGS(
            job.params, max_iter=5, history_size=4, bounds=bounds, **job.options
        )
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.step(job.closure)
        saved = optimizer.state_dict()
    return job.weights()


def lbfgs_in_a_box(job):
    return lbfgs(job, (-0.4, 0.4))


def minimized(job):
    stages = [tw.Stage(tw.Adam(0.05), 3), tw.Stage(tw.BFGS(), 5), tw.Stage(tw.LBFGS(), 5)]
    result = optim.minimize(job.loss, job.params, stages, **job.options)
    assert result.x.tolist() == job.weights().tolist()
    return job.weights()


def converged(job):
    if job.kind != "alone":
        with pytest.raises(ValueError, match="ranks would not save a checkpoint together"):
            optim.minimize(job.loss, job.params, checkpoint=job.folder / "run", **job.options)
    job.model[0].requires_grad_(False)
    result = optim.minimize(job.loss, job.params, **job.options)
    assert result.success, result.message
    return job.weights()


SCENARIOS = {
    clipped_adam: ["ddp", "zero", "fsdp", "partly sharded"],
    clipped_adam_by_tensor_operations: ["zero", "fsdp"],
    one_bad_element: ["ddp", "zero", "fsdp"],
    bad_element_and_clipping_by_triton: ["zero", "fsdp", "partly sharded"],
    resumed: ["ddp", "zero", "fsdp"],
    successors: ["ddp", "fsdp"],
    in_8_bits: ["ddp", "fsdp"],
    lbfgs: ["ddp", "by hand", "fsdp", "partly sharded"],
    lbfgs_in_a_box: ["ddp", "fsdp"],
    minimized: ["ddp", "by hand", "fsdp"],
    converged: ["by hand", "fsdp"],
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (folder / "store").as_uri(), patience, 2, rank)
    results = {}
    for scenario, kinds in SCENARIOS.items():
        for kind in kinds:
            results[scenario.__name__, kind] = scenario(Job(kind, folder))
    if rank == 0:  # a fit that only one rank runs must not wait for the other
        results["lbfgs", "alone"] = lbfgs(Job("alone"))
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
