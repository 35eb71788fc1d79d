"""What happens when a gradient is refused."""

import math
import warnings

from thalweg.optimizer.decision import counted

MAX_SKIPS_IN_A_ROW = 10


class SkippedStepWarning(RuntimeWarning):
    """A step was skipped, because its gradient was not finite or its square would overflow."""


def describe(gradient: str, largest: float) -> str:
    """Why a gradient with this largest element is refused."""
    if math.isfinite(largest):
        return f"{gradient} reaches {largest:.3g}, whose square overflows"
    return f"{gradient} holds {'NaN' if math.isnan(largest) else 'an infinity'}"


class Skips:
    """Counts refused gradients, and warns or raises as the `nonfinite` option says."""

    def __init__(self, policy: str) -> None:
        self.raises = policy == "raise"
        self.total = self.in_a_row = 0

    def refuse(self, cause: str, stacklevel: int) -> None:
        """`stacklevel` counts from the caller, as that of `warnings.warn` would."""
        if self.raises:
            raise FloatingPointError(f"{cause}; nothing was changed")
        self.total, self.in_a_row = counted(self.total, self.in_a_row, False, True)
        if self.in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{cause}, and {self.in_a_row} steps in a row have now been skipped; the "
                "parameters are those of the last good step. Lower the rate, set max_grad_norm, "
                "or look for a division by zero or a logarithm of zero in the loss"
            )
        message = f"{cause}; the step was skipped ({self.total} so far)"
        warnings.warn(message, SkippedStepWarning, stacklevel=stacklevel + 1)
