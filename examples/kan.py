"""Fit x² + 2eʸ with jaxKAN's own Kolmogorov-Arnold network.

First the six fits of jaxKAN's tutorial on optimizers, in its kind of loop, with `get_adam` and
`get_lbfgs` imported from Thalweg. Then the same model in float64, by Adam and then BFGS, and
by least squares.
It needs jaxkan, scikit-learn and matplotlib, and writes kan.png.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxkan.models.KAN import KAN
from sklearn.model_selection import train_test_split

import thalweg as tw
import thalweg.jax as twx
from thalweg.jax import get_adam, get_lbfgs

DECAY = {"schedule_type": "exponential", "decay_steps": 1000, "decay_rate": 0.9}
FITS = {
    "Adam, constant": (get_adam, {}, 2000),
    "Adam, exponential": (get_adam, DECAY, 2000),
    "Adam, cosine": (get_adam, {"schedule_type": "cosine", "decay_steps": 2000}, 2000),
    "Adam, warmup and exponential": (get_adam, DECAY | {"warmup_steps": 500}, 2000),
    "L-BFGS, memory 10": (get_lbfgs, {"memory_size": 10}, 100),
    "L-BFGS, memory 20": (get_lbfgs, {"memory_size": 20}, 100),
}
WARM_UP = tw.Stage(tw.Adam(1e-3), steps=2000)
CLOSER = {"Adam, then L-BFGS": [WARM_UP, tw.LBFGS(20)], "Adam, then BFGS": [WARM_UP, tw.BFGS()]}


def problem(dtype=np.float32):
    """The model, and the points and values to train and to test on."""
    with jax.enable_x64(False):  # so that both precisions get the same points and weights
        keys = jax.random.split(jax.random.PRNGKey(42))
        points = np.hstack([jax.random.uniform(k, (1000, 1), minval=-1, maxval=1) for k in keys])
        settings = {"D": 5, "flavor": "exact"}
        model = KAN([2, 6, 6, 1], layer_type="chebyshev", required_parameters=settings, seed=42)
    nnx.update(model, jax.tree.map(lambda w: jnp.asarray(w, dtype), nnx.state(model, nnx.Param)))
    points = points.astype(dtype)
    values = points[:, :1] ** 2 + 2 * np.exp(points[:, 1:])
    x, test_x, y, test_y = map(
        jnp.asarray, train_test_split(points, values, test_size=0.2, random_state=42)
    )
    return model, (x, y), (test_x, test_y)


def squared_error(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def misses(model, x, y):
    return model(x) - y


def train(model, transformation, steps, x, y):
    """The loss at each step."""

    @nnx.jit
    def step(model, optimizer, x, y):
        def loss_fn(model):
            return squared_error(model, x, y)

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads, value=loss, value_fn=loss_fn)
        return loss

    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    return np.array([step(model, optimizer, x, y) for _ in range(steps)])


def fit_in_a_loop(name):
    make, settings, steps = FITS[name]
    model, data, test = problem()
    losses = train(model, make(**settings), steps, *data)
    return losses, float(squared_error(model, *test))


def fit_closer(name, evaluations=6000):
    with jax.enable_x64(True):
        model, data, test = problem(np.float64)
        result = twx.minimize(squared_error, model, CLOSER[name], args=data, max_evals=evaluations)
        return result, float(squared_error(result.x, *test))


def fit_by_least_squares(steps=200):
    with jax.enable_x64(True):
        model, data, test = problem(np.float64)
        result = twx.least_squares(misses, model, args=data, max_steps=steps)
        return result, float(squared_error(result.x, *test))


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    print(f"{'fit':<30}{'evaluations':>12}{'train loss':>12}{'test loss':>12}")
    for name in FITS:
        losses, test_loss = fit_in_a_loop(name)
        left.loglog(np.arange(len(losses)) + 1, losses, label=name)
        print(f"{name:<30}{len(losses):>12,}{losses[-1]:>12.3e}{test_loss:>12.3e}")
    for name in (*CLOSER, "Least squares"):
        result, test_loss = fit_closer(name) if name in CLOSER else fit_by_least_squares()
        losses = result.history["fun"] / (1 if name in CLOSER else len(result.residuals))
        right.semilogy(result.history["nfev"], losses, label=name)
        print(f"{name:<30}{result.nfev:>12,}{losses[-1]:>12.3e}{test_loss:>12.3e}")
    for axes, title in ((left, "float32, in a training loop"), (right, "float64")):
        axes.set(title=title, xlabel="evaluations", ylabel="training loss")
        axes.legend(loc="lower left", fontsize="small")
    figure.savefig("kan.png", dpi=150)
