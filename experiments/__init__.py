"""The experiments of the Adam paper (Kingma and Ba, 2015). See docs/experiments.md."""

NAMES = (
    "logistic",
    "words",
    "dropout",
    "deterministic",
    "convolution",
    "bias",
    "extensions",
    "regret",
    "successors",
)
