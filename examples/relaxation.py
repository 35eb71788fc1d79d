"""Fit a relaxation time to every pixel of a simulated MRI scan. It writes relaxation.png."""

import time

import numpy as np

import thalweg as tw

ECHOES = np.linspace(0.01, 0.16, 16)  # seconds
NOISE = 15.0


def phantom(side=256):
    """The true T₂ of each pixel, and the image at each echo. Only the disc has a signal."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    t2 = np.where(np.hypot(x, y) < 0.9, 0.06, np.nan)
    for i, value in enumerate((0.02, 0.04, 0.09, 0.13, 0.18)):
        t2[np.hypot(x - 0.5 * np.cos(1.26 * i), y - 0.5 * np.sin(1.26 * i)) < 0.2] = value
    signal = 1000 * (1 + 0.3 * x[..., None]) * np.exp(-ECHOES / t2[..., None])
    return t2, np.random.default_rng(0).normal(np.nan_to_num(signal), NOISE)


def residuals(p, signal):
    return p["m0"][:, None] * np.exp(-ECHOES / p["t2"][:, None]) - signal


def fit(images):
    """Maps of T₂ and of its error, and the results."""
    has_signal = images[..., 0] > 6 * NOISE
    pixels = images[has_signal]
    start = {"m0": pixels[:, 0], "t2": 0.05}
    many = tw.least_squares_many(residuals, start, pixels, bounds={"t2": (1e-3, 5)})
    maps = np.full((2, *has_signal.shape), np.nan)
    maps[:, has_signal] = many.x["t2"], many.stderr["t2"]
    return *maps, many


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    truth, images = phantom()
    started = time.perf_counter()
    t2, error, many = fit(images)
    print(f"{many}\nin {time.perf_counter() - started:.2f} s")
    print(f"{(abs(t2 - truth) < error).sum() / len(many):.1%} are within one error of the truth")
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for axes, values, title in zip(panels, (t2, error), ("T₂", "Its standard error"), strict=True):
        figure.colorbar(axes.imshow(1000 * values), label="ms")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("relaxation.png", dpi=150)
