"""Runs transformers' code beside ours before it is replaced: that code changes often, and users change it too.

Each function returns how the two differ, or None.
"""

from collections.abc import Callable
from copy import copy
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from fla_layers.integrations.patching.attention import ConfigView
from fla_layers.integrations.patching.layout import CACHE_NAMES
from fla_layers.integrations.patching.swaps import Swap
from fla_layers.integrations.patching.twins import LowRank, base_of, blank_twin, normal, reference_functions, twin_of

TOLERANCE = 1e-3  # of each token's largest value; both sides compute in float32
# Small tokens bring out an epsilon, and large ones a clamp.
_TOKEN_SCALES = (1.0, 0.001, 1.0, 8.0, 0.03, 1.0, 3.0, 1.0, 1.0)


def _comparison(compare: Callable[..., str | None]) -> Callable[..., str | None]:
    """On the CPU whatever the caller's modes are, and without a draw from the caller's generators."""

    @wraps(compare)
    def guarded(*args: Any) -> str | None:
        with (
            torch.device("cpu"), torch.inference_mode(False), torch.enable_grad(),
            torch.autocast("cpu", enabled=False), torch.random.fork_rng([]),
        ):  # fmt: skip
            try:
                return compare(torch.Generator().manual_seed(0), *args)
            except Exception as error:
                return f"a trial run raised {type(error).__name__}: {error}"

    return guarded


@_comparison
def compare_part(random: torch.Generator, swap: Swap) -> str | None:
    first = next(iter(swap.module.children()), None)
    size = swap.module.weight.shape[0] if first is None else _input_size(swap.module)
    return _compare_in_training(_on_twin(swap, random), _tokens(random, size), random)


@_comparison
def compare_mixer(random: torch.Generator, swap: Swap) -> str | None:
    swap = _on_twin(swap, random)
    swap.module.chunk_size = 8  # transformers' memory grows with the square of a chunk
    long = torch.cat([_tokens(random, swap.module.hidden_size) for _ in range(8)], 1)  # more than a chunk of 64
    with reference_functions(swap.module):
        return _compare_in_training(swap, long, random) or _compare_with_caches(swap, long[:, : len(_TOKEN_SCALES)])


@_comparison
def compare_attention(random: torch.Generator, swap: Swap) -> str | None:
    swap = _on_twin(swap, random)
    layer, name = swap.module.train(), _cache_name(swap)
    vars(layer).update(layer_idx=0, attention_dropout=0.0, config=ConfigView(layer.config, "eager"))
    x = _tokens(random, layer.q_proj.in_features).requires_grad_()
    cos, sin = normal(random, 2, *x.shape[:2], layer.head_dim // 4 * 2) / 2
    cotangent, results = normal(random, *x.shape), []
    with reference_functions(layer):
        for forward in (swap.original, partial(swap.function, swap)):
            cache: Any = DynamicCache()
            output, _ = forward(x, position_embeddings=(cos, sin), attention_mask=None, **{name: cache})
            (gradient,) = torch.autograd.grad(output, x, cotangent)
            results.append((output, gradient.flatten(1), cache.layers[0].keys, cache.layers[0].values))
    return "its results are not those expected" if any(map(_differs, *results)) else None


@_comparison
def compare_head(random: torch.Generator, model: Any, scale: float) -> str | None:
    """Whether the logits are the output layer's times `scale`, and the loss is no more than their cross entropy."""
    twin, decoder, head = blank_twin(model), blank_twin(model.base_model), LowRank(base_of(model.lm_head), random)
    hidden = _tokens(random, head.in_features)
    decoder.forward = lambda *_, **__: _Decoded(hidden)
    twin._modules.update({"lm_head": head, model.base_model_prefix: decoder})
    vars(twin).pop("_loss_function", None)
    labels = torch.randint(head.out_features, hidden.shape[:2], generator=random)
    output = type(model).forward(twin, input_ids=labels, labels=labels, output_router_logits=False, return_dict=True)
    logits = head(hidden) * scale
    if _differs(output.logits, logits):
        return "the model changes the output layer's logits, as final_logit_softcapping does"
    if not torch.isclose(output.loss, F.cross_entropy(logits[0, :-1], labels[0, 1:]), rtol=1e-5, atol=0):
        return "the model's loss is more than cross entropy, as with z_loss_coefficient"
    return None


class _Decoded:
    """Any decoder's output, with nothing but the hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _on_twin(swap: Swap, random: torch.Generator) -> Swap:
    swap = copy(swap)
    swap.module = twin_of(swap.module, random)
    return swap


def _cache_name(swap: Swap) -> str:
    return next(name for name in CACHE_NAMES if name in swap.parameters)


def _input_size(module: Any) -> int:
    """An MLP's first linear layer reads the input."""
    return next(base.in_features for base in map(base_of, module.children()) if hasattr(base, "in_features"))


def _tokens(random: torch.Generator, size: int) -> Tensor:
    return normal(random, 1, len(_TOKEN_SCALES), size) * torch.tensor(_TOKEN_SCALES, dtype=torch.float32)[:, None]


def _compare_in_training(swap: Swap, x: Tensor, random: torch.Generator) -> str | None:
    swap.module.train()
    x = x.clone().requires_grad_()
    theirs, ours = swap.original(x), swap.function(swap, x)
    if _differs(theirs, ours):
        return "its output is not the one expected"
    cotangent = normal(random, *ours.shape)
    gradients = [torch.autograd.grad(output, x, cotangent)[0].flatten(1) for output in (theirs, ours)]
    return "its gradient is not the one expected" if _differs(*gradients) else None


@torch.no_grad()
def _compare_with_caches(swap: Swap, x: Tensor) -> str | None:
    mixer, name = swap.module.eval(), _cache_name(swap)
    mixer.layer_idx += 1  # the comparison stands for the later layers too
    layers: list[Any] = [LinearAttentionLayer(), LinearAttentionLayer()]
    theirs, ours = ({name: Cache(layers=[layer] * (mixer.layer_idx + 1))} for layer in layers)
    for part in x.split([x.shape[1] - 3, 2, 1], 1):
        if part.shape[1] == 1 and "time_step_limit" in vars(mixer):
            mixer.time_step_limit = (0.0, torch.inf)  # transformers leaves it out for a single token
        if _differs(swap.original(part, **theirs), swap.function(swap, part, **ours)):
            return "its output with a cache is not the one expected"
        for kind in ("conv_states", "recurrent_states"):
            if _differs(*(getattr(layer, kind)[0].flatten(1) for layer in layers)):
                return f"the {kind} of its cache are not those expected"
    return None


def _differs(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.squeeze().shape != ours.squeeze().shape:
        return True
    theirs, ours = (x.reshape(*ours.shape[:2], -1) if ours.ndim > 2 else x for x in (theirs, ours))
    return not ((theirs - ours).abs() <= TOLERANCE * theirs.abs().amax(-1, keepdim=True)).all()
