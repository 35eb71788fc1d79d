"""The optimizers that work on whole matrices. Each takes a module, as well as parameters."""

from typing import Any, ClassVar

from torch import Tensor, nn, optim

from thalweg import rules
from thalweg.backends.torch.groups import ParamGroup
from thalweg.torch.optimizers import Betas, Setting
from thalweg.torch.rule_optimizer import RuleOptimizer

_TABLES = nn.Embedding, nn.EmbeddingBag


class Muon(RuleOptimizer, optim.Muon):
    """One optimizer for a whole model: Muon for its hidden matrices, and AdamW for the rest.

    Given a module, it finds the embeddings and the head. Given parameters, a group with
    `orthogonalize=False` takes AdamW's steps, as vectors always do. Either way AdamW's rate carries
    over. Given only matrices, as torch's Muon must be, it has that one's defaults and results.
    """

    _state_names: ClassVar = {"m": "momentum_buffer", "v": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: Setting = 1e-3,
        weight_decay: Setting = 0.1,
        momentum: Setting = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = rules.Muon.ns_coefficients,  # type: ignore[assignment]
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        is_module = isinstance(params, nn.Module)
        params = _hidden_and_rest(params) if is_module else params
        # torch's base class knows every way to give parameters, and reads each iterator once.
        groups = optim.Optimizer(params, {}).param_groups
        are_plain = all("orthogonalize" not in group for group in groups)
        if are_plain and all(p.ndim == 2 for group in groups for p in group["params"]):
            options.setdefault("ns_dtype", "bfloat16")
        else:
            adjust_lr_fn = adjust_lr_fn or "match_rms_adamw"
        options.update(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        options.update(ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps)
        super().__init__(groups, rules.Muon(), adjust_lr_fn=adjust_lr_fn, **options)


class SOAP(RuleOptimizer):
    """Adam in the eigenbasis of each matrix's gradients."""

    _state_names: ClassVar = {"m": "exp_avg", "v": "exp_avg_sq"}

    def __init__(
        self,
        params: Any,
        lr: Setting = 3e-3,
        betas: Betas = (0.95, 0.95),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.01,
        **options: Any,
    ) -> None:
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        given = params.named_parameters() if isinstance(params, nn.Module) else params
        super().__init__(given, rules.SOAP(), **options)


class Adafactor(RuleOptimizer, optim.Adafactor):
    """Keeps a second moment for each row and each column of a matrix."""

    def __init__(
        self,
        params: Any,
        lr: Setting = 1e-2,
        beta2_decay: Setting = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: Setting = 1.0,
        weight_decay: Setting = 0.0,
        **options: Any,
    ) -> None:
        options.update(lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay)
        given = params.named_parameters() if isinstance(params, nn.Module) else params
        super().__init__(given, rules.Adafactor(), **options)


def _hidden_and_rest(model: nn.Module) -> list[ParamGroup]:
    """The head is the model's own choice, as in Transformers, or else its last linear layer."""
    modules = list(model.modules())
    head = getattr(model, "get_output_embeddings", lambda: None)()
    head = head or next((each for each in reversed(modules) if isinstance(each, nn.Linear)), None)
    ends = (each for each in modules if each is head or isinstance(each, _TABLES))
    others = {param for each in ends for param in each.parameters()}
    groups: dict[bool, list[tuple[str, Tensor]]] = {True: [], False: []}
    for name, param in model.named_parameters():
        groups[param.ndim >= 2 and param not in others].append((name, param))
    return [{"params": own, "orthogonalize": is_hidden} for is_hidden, own in groups.items() if own]
