"""Cascade attention for transformers' models, through its attention interface."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from fla_layers.integrations.shared_prefix.cache import SharedPrefixCache, attention_options
from fla_layers.integrations.shared_prefix.refusals import all_modules
from fla_layers.layers.caches.recurrent import Recurrence, Tensors
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes, refusal
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.ops.attention import MAX_HEAD_SIZE

IMPLEMENTATION = "fla_layers_cascade"

# Arguments that reach an attention function without changing what it computes.
_IGNORED = ("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "output_router_logits")
_FEATURES = {
    "dropout": "attention dropout, which model.eval() turns off",
    "position_bias": "a position bias",
}
_COMPUTES = "cannot share prefixes in a model that computes with its attention mask"
_switching = Lock()


class _NotATensor(CannotSharePrefixes, AttributeError):
    """Also an AttributeError, so that `hasattr` still answers."""


@dataclass(frozen=True)
class MaskRule:
    """Models hand this to their attention layers in place of a mask. Some name a layer's window nowhere else."""

    sees: Callable[..., Tensor]  # (row, head, query, key) -> bool
    window: int | None
    has_overlay: bool

    def is_causal(self, length: int, device: torch.device) -> bool:
        """Whether a query sees just itself and the keys before it, within the window. Tried on a few queries."""
        if self.has_overlay:
            return False
        keys = torch.arange(length, device=device)
        queries = keys[[0, length // 2, max(length - 2, 0), length - 1], None]
        expected = (keys <= queries) & (keys > queries - (self.window or length))
        first = keys.new_zeros(1, 1)
        return bool((self.sees(first, first, queries, keys[None]) == expected).all())

    def __getitem__(self, index: Any) -> "MaskRule":
        """Gemma 4 slices its masks to the tokens that get logits, which may be all."""
        parts = index if isinstance(index, tuple) else (index,)
        if all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            return self
        raise CannotSharePrefixes(f"{_COMPUTES} (it takes a part of it)")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensor(f"{_COMPUTES} (it reads .{name})")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise CannotSharePrefixes(f"{_COMPUTES} (it calls {function.__name__})")


def make_mask_rule(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size, use_vmap)


class TreePass:
    """The `cascade=` of a pass over a prefix tree. It checks each layer, so that later steps need not."""

    def __init__(self, walk: TreeWalk, longest: int, has_gaps: bool) -> None:
        """`longest` is the length that a row may reach; `has_gaps`, whether one has padding between its tokens."""
        self._walk, self.longest, self._has_gaps = walk, longest, has_gaps
        self.rules: list[MaskRule] = []  # those met so far
        self.callers: list[nn.Module] = []  # the module of each call of attention so far
        self.recurrences = 0
        self.switched = ExitStack()  # holds a layer that is being run again

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Any, scale: float | None, extras: dict[str, Any]
    ) -> Tensor:
        """For [B, T, heads, D], as `SharedPrefixCache.attend` in the later steps."""
        if obstacle := _obstacle_in_arguments(module, rule, extras) or self._obstacle_in_shapes(q, k, v, rule):
            raise refusal(module, obstacle)
        self.callers.append(module)
        return self._walk.attend(q, k, v, **attention_options(rule, scale, extras))

    def advance(self, recurrence: Recurrence, inputs: Tensors) -> Tensor:
        self.recurrences += 1
        return self._walk.advance(recurrence, inputs)

    def _obstacle_in_shapes(self, q: Tensor, k: Tensor, v: Tensor, rule: MaskRule) -> str | None:
        if not q.shape[:2] == k.shape[:2] == (1, len(self._walk.tree.tokens)):
            return "its queries and keys are not one for each token"
        if max(k.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
            return f"its keys have size {k.shape[3]} and its values {v.shape[3]}, expected at most {MAX_HEAD_SIZE}"
        if self._has_gaps and rule.window is not None and rule.window < self.longest:
            return "its sliding window would count the zeros between the tokens of attention_mask; pad at the ends only"
        if rule not in self.rules:
            if not rule.is_causal(q.shape[1], q.device):
                return "its mask is neither causal nor a causal sliding window"
            self.rules.append(rule)
        return None


def _obstacle_in_arguments(module: nn.Module, rule: Any, extras: dict[str, Any]) -> str | None:
    extras = dict(extras)
    is_causal, window = extras.pop("is_causal", None), extras.pop("sliding_window", None)
    for name, value in extras.items():
        is_off = value is None or (isinstance(value, int | float) and not value)
        if not is_off and name not in (*_IGNORED, "softcap", "s_aux"):
            return f"it uses {_FEATURES.get(name, 'an unknown option of attention')} ({name})"
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        return "its attention is not causal"
    if not isinstance(rule, MaskRule):
        return "its mask does not come from transformers' mask interface"
    if window and window != rule.window:
        return f"its sliding_window is {window}, but its mask's is {rule.window}"
    return None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    cascade: TreePass | SharedPrefixCache | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if cascade is None:
        raise refusal(module, "the model does not hand keyword arguments down to it, or has another caller meanwhile")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return cascade.attend(module, q, k, v, attention_mask, scaling, extras), None


@contextmanager
def cascade_attention_in(model: nn.Module) -> Iterator[None]:
    """Within this, the model's attention layers call the `cascade=` argument of its forward."""
    found = (vars(module).get("config") for module in all_modules(model))
    configs = {id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values()
    # Not through the property, which would give a config's parts the same value when it is put back.
    with _switching:
        before = [config._attn_implementation for config in configs]
        if IMPLEMENTATION in before:
            raise RuntimeError("model is already in a call that shares prefixes, expected one call at a time")
        for config in configs:
            config._attn_implementation_internal = IMPLEMENTATION
    try:
        yield
    finally:
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation


@contextmanager
def switching_for_recomputation(layers: list[nn.Module]) -> Iterator[None]:
    """Gradient checkpointing runs layers again after `cascade_attention_in` has ended, perhaps among ordinary calls.

    Within this, hooks switch each of `layers` whenever it gets a `TreePass`.
    """
    with ExitStack() as hooks:
        for module in set(layers):
            hooks.enter_context(module.register_forward_pre_hook(_switch, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(_switch_back, with_kwargs=True, always_call=True))
        yield


def _switch(module: Any, args: tuple, inputs: dict[str, Any]) -> None:
    if isinstance(inputs.get("cascade"), TreePass) and module.config._attn_implementation != IMPLEMENTATION:
        inputs["cascade"].switched.enter_context(cascade_attention_in(module))


def _switch_back(module: nn.Module, args: tuple, inputs: dict[str, Any], output: Any) -> None:
    if isinstance(inputs.get("cascade"), TreePass):
        inputs["cascade"].switched.close()


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask_rule)
