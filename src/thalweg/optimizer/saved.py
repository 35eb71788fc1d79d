"""Check a saved state against the `Optimizer` that it is to be loaded into."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thalweg.optimizer.formula import STAMPS
from thalweg.optimizer.parameter import ORDER, Parameter
from thalweg.rules import Rule
from thalweg.settings import COUNT, FINITE, NON_NEGATIVE

_COUNTERS = {
    **dict.fromkeys(("steps", "skipped", "skipped_in_a_row"), COUNT),
    "average_total": NON_NEGATIVE,
    "average_clock": FINITE,
}


def checked_state(
    saved: Mapping[str, Any], rule: Rule, parameters: Sequence[Parameter]
) -> tuple[int, int, int, float, float]:
    """Raises unless `saved` fits; returns its counters."""
    _require_keys(saved, {"method", "lr", "state", *_COUNTERS}, "the saved state")
    if saved["method"] != (own := type(rule).__name__):
        raise ValueError(f"the state was saved by {saved['method']}, and this is {own}")
    _require_keys(saved["state"], {p.name for p in parameters}, "the saved state")
    for parameter in parameters:
        entry = saved["state"][parameter.name]
        like = {key: value for key, value in parameter.saved().items() if key != STAMPS}
        if rule.average is not None and isinstance(entry, Mapping) and STAMPS in entry:
            like[STAMPS] = np.empty(parameter.shape[:1] or 1)
        require_like(entry, like, f"the saved state of {parameter.name}")
        if ORDER in like and not np.array_equal(entry[ORDER], like[ORDER]):
            raise ValueError(f"8-bit state needs {parameter.name} laid out as it was when saved")
    return tuple(check(f"the saved {key}", saved[key]) for key, check in _COUNTERS.items())


def require_like(entry: Any, like: Mapping[str, Any], name: str) -> None:
    """The same keys, and for each an array of the same shape and kind."""
    _require_keys(entry, set(like), name)
    for key, example in like.items():
        given, wanted = np.asarray(entry[key]), np.asarray(example)
        if given.shape != wanted.shape or given.dtype.kind != wanted.dtype.kind:
            raise ValueError(
                f"in {name}, {key} is {given.dtype} with shape {given.shape}, "
                f"and should be {wanted.dtype} with shape {wanted.shape}"
            )


def _require_keys(given: Any, keys: set[str], name: str) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
    if missing := keys - given.keys():
        raise ValueError(f"{name} lacks {', '.join(sorted(missing))}")
    if extra := given.keys() - keys:
        raise ValueError(f"{name} has no place here for {', '.join(sorted(map(str, extra)))}")
