"""Chooses what to replace in a model, and replaces all of it or nothing."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from fla_layers.integrations.patching import attention, decoder, generation, head, mixers, parts
from fla_layers.integrations.patching.comparisons import compare_attention, compare_head, compare_mixer, compare_part
from fla_layers.integrations.patching.families import FAMILIES, Family
from fla_layers.integrations.patching.gated_attention import may_be_gated
from fla_layers.integrations.patching.recognition import (
    RECURRENT,
    count_layers,
    is_attention,
    is_mixer,
    modeling_module,
)
from fla_layers.integrations.patching.swaps import HUB_KERNEL, Swap, foreign_method, remove_swaps
from fla_layers.integrations.patching.twins import likeness
from fla_layers.runtime.checks import check_flags

_Model = TypeVar("_Model", bound=nn.Module)
_HAD_KERNELS = "_fla_layers_had_kernels"


def patch(model: _Model, *, return_logits: bool = True) -> _Model:
    """Makes a model of transformers run on this package's ops, in place, and returns it.

    It replaces the recurrence, the convolution, the norms, SwiGLU and the loss, keeps packed documents apart, and lets
    `generate` replay its steps as a CUDA graph. The weights and the config stay as they are. A second call replaces
    the first. The Hub's kernels, which newer releases of transformers load by default, are off until `unpatch`.

    Args:
        model: A hybrid or Llama-style model, with any head, possibly wrapped by PEFT.
        return_logits: False makes a call with labels compute its loss in chunks, and return no logits.

    Raises:
        ValueError: It names the model, the option or the layer that cannot be patched. The model is then unchanged.
    """
    check_flags(return_logits=return_logits)
    inner = _pretrained_model(model)
    family, stack = _family_of(inner), inner.get_decoder()
    is_language_model = "lm_head" in inner._modules and isinstance(inner, GenerationMixin)
    if not (is_language_model or return_logits):
        raise _refusal(inner, "return_logits is False, expected True for a model without a language-model head")
    with _turning_kernels_off(inner):
        swaps = _swaps_of_layers(inner, stack, family)
        swaps.append(Swap(stack, decoder.forward, family.recurrence is not None))
        swaps.append(Swap(stack, decoder.refuse_replica, name="_replicate_for_data_parallel"))
        if is_language_model:
            swaps += _swaps_of_language_model(inner, family, return_logits)

    _remove_patch(model)
    for swap in swaps:
        swap.install()
    if is_language_model and inner.loss_function is ForCausalLMLoss:
        inner.loss_function = head.causal_lm_loss
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, in place, and returns the model. A model that is not patched stays as it is."""
    inner = _pretrained_model(model)
    _remove_patch(model)
    if vars(inner).pop(_HAD_KERNELS, False):
        inner.use_kernels = True
    return model


def _remove_patch(model: nn.Module) -> None:
    for module in model.modules():
        remove_swaps(module)
        if vars(module).get("_loss_function") is head.causal_lm_loss:
            del vars(module)["_loss_function"]


@contextmanager
def _turning_kernels_off(model: Any) -> Iterator[None]:
    """While they are on, `train` and `eval` replace the same forwards as `patch`. An error takes the change back."""
    if not model.use_kernels:
        yield
        return
    hosts = [x for module in model.modules() for x in (module, *vars(module).get("_kernel_funcs", {}).values())]
    before = [(vars(host), dict(vars(host))) for host in hosts]
    try:
        model.reset_kernels()
        for attributes, old in before[1:]:
            if HUB_KERNEL not in old:  # the reset also drops forwards that are the user's
                attributes.update(old)
        yield
    except BaseException:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)
        raise
    vars(model)[_HAD_KERNELS] = True


def _pretrained_model(model: Any) -> Any:
    """`model` itself, or the one inside a wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model is a {type(model).__name__}, expected a model of transformers")


def _refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"cannot patch {type(model).__name__}: {reason}")


def _family_of(model: Any) -> Family:
    kind = model.config.model_type
    if kind not in FAMILIES:
        raise _refusal(model, f"its model_type is {kind!r}, expected one of {', '.join(sorted(FAMILIES))}")
    if not modeling_module(model.get_decoder()):
        raise _refusal(model, "its code does not come with transformers. Load it without trust_remote_code")
    # Older releases, which have no `kernels_mode`, cannot take kernels back. None can undo a config's fusions.
    if model.use_kernels and (getattr(model, "kernels_mode", None) is None or vars(model).get("kernel_config")):
        raise _refusal(model, "use_kernels is True, expected False: the Hub's kernels replace the same layers")
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise _refusal(model, f"its tp_size is {model.tp_size}, expected no tensor parallelism")
    return FAMILIES[kind]


def _swaps_of_layers(model: Any, stack: Any, family: Family) -> list[Swap]:
    swaps, verdicts, fused = list[Swap](), dict[Hashable, Any](), set[nn.Module]()

    def difference(compare: Callable[[Swap], str | None], swap: Swap) -> str | None:
        key = swap.function, swap.settings, likeness(swap.module)
        if key not in verdicts:
            verdicts[key] = compare(swap)
        return verdicts[key]

    for name, module in stack.named_modules():
        reason = None
        if is_mixer(module):
            swaps.append(Swap(module, mixers.forward, family.recurrence))
            reason = _obstacle_in_layer(module) or mixers.obstacle_in(swaps[-1]) or difference(compare_mixer, swaps[-1])
        elif is_attention(module):
            reason, gated = _obstacle_in_layer(module), Swap(module, attention.forward, True)
            is_gated = not reason and may_be_gated(module) and not difference(compare_attention, gated)
            swaps.append(Swap(module, attention.forward, is_gated))
            fused.update(module.children() if is_gated else ())  # it reads its norms' weights itself
        elif module not in fused and modeling_module(module) and foreign_method(module) is None:
            # A norm or an MLP that computes something else stays as it is.
            swaps += [swap for swap in parts.candidates(module) if not difference(compare_part, swap)][:1]
        if reason:
            raise _refusal(model, f"{name} ({type(module).__name__}) cannot be replaced: {reason}")

    found = sum(swap.function is mixers.forward for swap in swaps)
    lacks_types = family.recurrence is not None and not getattr(stack.config, "layer_types", None)
    if lacks_types or found < count_layers(stack, RECURRENT):
        raise _refusal(model, f"only {found} of its recurrent layers have a conv1d, expected all in its layer_types")
    return swaps


def _obstacle_in_layer(module: nn.Module) -> str | None:
    if foreign_method(module) is not None:
        return "its forward has been replaced"
    return None if modeling_module(module) else "it is no part of this model in transformers"


def _swaps_of_language_model(model: Any, family: Family, return_logits: bool) -> list[Swap]:
    obstacle = compare_head(model, family.logits_scale(model))
    if not return_logits and (reason := obstacle or head.obstacle_in_loss(model, {})):
        raise _refusal(model, f"return_logits is False, but {reason}")
    return [
        Swap(model, head.forward, head.HeadSettings(family, return_logits, obstacle), keywords=head.KEYWORDS),
        Swap(model, generation.generate, family, "generate", keywords=["cuda_graph"]),
        Swap(model, generation.prefill, name="_prefill"),
        Swap(model, generation.prepare_inputs, name="prepare_inputs_for_generation"),
    ]
