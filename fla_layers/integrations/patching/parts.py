"""Forwards for the modules that map each token by itself: RMS norms, SwiGLU and the gate of Kimi delta attention."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from fla_layers.integrations.patching.swaps import Swap
from fla_layers.layers.parts.fusion import plain_matrix, plain_parameters, project_in_parts
from fla_layers.ops.fused import gated_rms_norm, linears, step_gates, swiglu
from fla_layers.runtime.backend import autocast_is_on, follow_autocast

# The children of an MLP with one projection for both halves: that, the activation and the way back.
_JOINED_MLPS = (("input_linear", "activation", "output_linear"), ("gate_up_proj", "activation_fn", "down_proj"))


def candidates(module: nn.Module) -> Iterator[Swap]:
    """Judged by names alone. Only a comparison tells which of them, if any, computes what `module` does."""
    children = set(module._modules)
    if type(module).__name__.endswith("RMSNorm") and list(module._parameters) == ["weight"]:
        yield from (Swap(module, _rms_norm, zero_centered) for zero_centered in (False, True))
    elif children == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        yield Swap(module, _mlp)
    elif children == {"f_a_proj", "f_b_proj"}:
        yield Swap(module, _forget_gate)
    yield from (Swap(module, _joined_mlp, names) for names in _JOINED_MLPS if children == set(names))


def plain_weight(norm: nn.Module) -> Tensor | None:
    """None if calling `norm` would do anything but run transformers' forward."""
    (found,) = plain_parameters(norm)
    return found[0] if found and type(norm).__module__.startswith("transformers.") else None


def _is_plain_silu(activation: nn.Module) -> bool:
    return plain_parameters(activation)[0] is not None and type(activation) in (nn.SiLU, SiLUActivation)


def project_all(x: Tensor, *maps: nn.Module) -> Sequence[Tensor]:
    matrices: list[Any] = [plain_matrix(linear) for linear in maps]
    if any(matrix is None for matrix in matrices):
        return [linear(x) for linear in maps]
    return linears(x, matrices)


def norm_and_project(
    x: Tensor, gate: Tensor | None, weight: Tensor, linear: nn.Module, size: int, eps: float, activation: str = "silu"
) -> Tensor:
    matrix = plain_matrix(linear)
    output = gated_rms_norm(x, gate, weight, matrix, head_size=size, eps=eps, activation=activation)
    return linear(output) if matrix is None else output


def gate_and_project(gate: Tensor, up: Tensor, linear: nn.Module, activation: str = "silu") -> Tensor:
    matrix = plain_matrix(linear)
    output = swiglu(gate, up, matrix, activation=activation)
    return linear(output) if matrix is None else output


def _only_input(swap: Swap, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """Whatever its name. None where the module's own code must run."""
    return (*args, *kwargs.values())[0] if len(args) + len(kwargs) == 1 and not swap.is_stale() else None


def _rms_norm(swap: Swap, /, *args: Any, **kwargs: Any) -> Tensor:
    x, weight, options = _only_input(swap, args, kwargs), swap.module.weight, vars(swap.module)
    # With a wider weight, models differ in the dtype of the result, and only autocast makes that harmless.
    if x is None or (weight.dtype.itemsize > x.dtype.itemsize and not autocast_is_on(x)):
        return swap.original(*args, **kwargs)
    eps = options["eps"] if "eps" in options else options["variance_epsilon"]
    return gated_rms_norm(x, None, weight, eps=eps, zero_centered=swap.settings)


def _mlp(swap: Swap, /, *args: Any, **kwargs: Any) -> Tensor:
    x, mlp = _only_input(swap, args, kwargs), swap.module
    if x is None or not _is_plain_silu(mlp.act_fn):
        return swap.original(*args, **kwargs)
    gate, up = project_all(follow_autocast(x), mlp.gate_proj, mlp.up_proj)
    if "gate_multiplier" not in vars(mlp):
        return gate_and_project(gate, up, mlp.down_proj)
    return gate_and_project(gate * mlp.gate_multiplier, up, mlp.down_proj) * mlp.down_multiplier


def _joined_mlp(swap: Swap, /, *args: Any, **kwargs: Any) -> Tensor:
    x, (first, activation, last) = (
        _only_input(swap, args, kwargs),
        [swap.module._modules[name] for name in swap.settings],
    )
    if x is None or not _is_plain_silu(activation):
        return swap.original(*args, **kwargs)
    gate, up = project_in_parts(x, None, first, [first.out_features // 2] * 2, "auto")
    return gate_and_project(gate, up, last)


def _forget_gate(swap: Swap, /, *args: Any, **kwargs: Any) -> Tensor:
    x, gate = _only_input(swap, args, kwargs), swap.module
    if x is None:
        return swap.original(*args, **kwargs)
    g, _ = step_gates(gate.f_b_proj(gate.f_a_proj(x)), gate.A_log.flatten(), gate.dt_bias)
    return g.unflatten(2, (gate.num_heads, gate.head_dim))
