"""The optimizers of `torch.optim`: their signatures, and their names for the state.

The formulas are in `thalweg.rules`, and the options that all share are in `RuleOptimizer`.
"""

from typing import Any, ClassVar

from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from thalweg import rules
from thalweg.backends.torch.steps.lane import Conventions
from thalweg.rules import variants
from thalweg.schedules import Hyper
from thalweg.torch.rule_optimizer import RuleOptimizer

type Setting = Hyper | Tensor
type Betas = tuple[Setting, Setting]


class SGD(RuleOptimizer, optim.SGD):
    """Gradient descent, with momentum if asked."""

    _state_names: ClassVar = {"v": "momentum_buffer"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        options.update(nesterov=nesterov)
        super().__init__(params, rules.SGD(), **options)

    def _conventions(self, rule: Any) -> Conventions:
        return Conventions(self._state_names, not rule.weight_decay, rows_coast=bool(rule.momentum))


class Adam(RuleOptimizer, optim.Adam):
    """Steps by the mean of the gradient over its root mean square."""

    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, rules.Adam(), **options)


class AdamW(RuleOptimizer, optim.AdamW):
    """Adam with decoupled weight decay."""

    _state_names = Adam._state_names
    _never_loaded = (*Adam._never_loaded, "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, rules.AdamW(), **options)


class Adamax(RuleOptimizer, optim.Adamax):
    """Adam with the infinity norm."""

    _state_names: ClassVar = {"m": "exp_avg", "u": "exp_inf"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach)
        super().__init__(params, rules.Adamax(), **options)


class NAdam(RuleOptimizer, optim.NAdam):
    """Adam with Nesterov's momentum."""

    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        momentum_decay: Setting = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        options.update(momentum_decay=momentum_decay)
        options.update(decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, rules.NAdam(), **options)


class RAdam(RuleOptimizer, optim.RAdam):
    """Adam with the variance of its early steps rectified."""

    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        options.update(decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, rules.RAdam(), **options)


class SparseAdam(RuleOptimizer, optim.SparseAdam):
    """Adam on only the rows that a sparse gradient has. A dense one has them all."""

    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, maximize=maximize)
        super().__init__(params, variants.SparseAdam(), **options)

    def _conventions(self, rule: Any) -> Conventions:
        return Conventions(self._state_names, visits_rows=True)

    def _takes_gpu_kernel(self) -> bool:
        return False


class Adagrad(RuleOptimizer, optim.Adagrad):
    """Divides the gradient by the root of the sum of its squares."""

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-2,
        lr_decay: Setting = 0,
        weight_decay: Setting = 0,
        initial_accumulator_value: float = 0,
        eps: Setting = 1e-10,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options.update(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay)
        options.update(initial_accumulator_value=initial_accumulator_value, eps=eps)
        options.update(foreach=foreach)
        super().__init__(params, rules.Adagrad(), **options)

    def share_memory(self) -> None:
        """Put the sums in shared memory, for processes that train one model together."""
        self._replan(eager=True).release()
        for entry in self.state.values():
            entry["sum"].share_memory_()

    def _conventions(self, rule: Any) -> Conventions:
        return Conventions(self._state_names, not rule.weight_decay)


class RMSprop(RuleOptimizer, optim.RMSprop):
    """Divides the gradient by its recent root mean square."""

    _state_names: ClassVar = {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-2,
        alpha: Setting = 0.99,
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        momentum: Setting = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
        options.update(centered=centered, capturable=capturable, foreach=foreach)
        options.update(maximize=maximize, differentiable=differentiable)
        super().__init__(params, rules.RMSprop(), **options)


class Adadelta(RuleOptimizer, optim.Adadelta):
    """Scales the gradient by the ratio of recent steps to recent gradients."""

    _state_names: ClassVar = {"v": "square_avg", "u": "acc_delta"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1.0,
        rho: Setting = 0.9,
        eps: Setting = 1e-6,
        weight_decay: Setting = 0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options.update(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach)
        super().__init__(params, rules.Adadelta(), **options)


class Lion(RuleOptimizer):
    """Steps of one size, by the sign of a mix of gradient and momentum."""

    _state_names: ClassVar = {"m": "exp_avg"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: Setting = 0,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, rules.Lion(), **options)


class Rprop(RuleOptimizer, optim.Rprop):
    """A length of step for each variable, which grows while its gradient keeps its sign."""

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-2,
        etas: Betas = (0.5, 1.2),
        step_sizes: Betas = (1e-6, 50),
        **options: Any,
    ) -> None:
        super().__init__(params, rules.Rprop(), lr=lr, etas=etas, step_sizes=step_sizes, **options)


class ASGD(RuleOptimizer, optim.ASGD):
    """Descent at a falling rate, with an average of its later iterates."""

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-2,
        lambd: Setting = 1e-4,
        alpha: Setting = 0.75,
        t0: Setting = 1e6,
        weight_decay: Setting = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        options.update(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
        options.update(foreach=foreach, maximize=maximize)
        options.update(differentiable=differentiable, capturable=capturable)
        super().__init__(params, rules.ASGD(), **options)


class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW with no schedule. Evaluate and save the model inside `averaged()`."""

    _state_names: ClassVar = {"v": "exp_avg_sq"}

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 2.5e-3,
        betas: Betas = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        warmup_steps: int = 0,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, rules.ScheduleFreeAdamW(), warmup_steps=warmup_steps, **options)
