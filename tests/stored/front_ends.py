"""What the stored files of torch and JAX were made from. Each run was cut short at step 10."""

import numpy as np

import thalweg as tw

START = np.array([-1.2, 1.0, 0.3, 0.5])
METHODS = {
    "adam": tw.NAdam(tw.schedules.cosine(0.05, 40), average=0.9),
    "lbfgs": tw.LBFGS(3),
    "bfgs": tw.BFGS(),
}


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def in_torch(name, **options):
    import torch

    import thalweg.torch

    x = torch.tensor(START, requires_grad=True)
    return thalweg.torch.minimize(lambda: rosenbrock(x), x, METHODS[name], **options)


def in_jax(name, **options):
    import jax

    import thalweg.jax

    def loss(x):
        return rosenbrock(x), {"first": x[0]}

    with jax.enable_x64(True):
        return thalweg.jax.minimize(loss, START, METHODS[name], has_aux=True, **options)


def torch_optimizer():
    """Its state was saved after 5 steps."""
    import torch

    import thalweg.torch

    params = [torch.ones(3, dtype=dtype) for dtype in (torch.bfloat16, torch.float64)]
    return thalweg.torch.NAdam(params, tw.schedules.cosine(0.1, 20), average=0.9)


def step_torch(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        for param in params:
            param.grad = param * param.new_tensor([1, -2, 3])
        optimizer.step()
    return params
