"""Next-token log-probabilities of a padded batch, from one pass over the tree of its shared prefixes."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from fla_layers.integrations.shared_prefix.head import DeferredHead
from fla_layers.integrations.shared_prefix.refusals import all_modules, check_adapters, check_batch, language_model
from fla_layers.integrations.shared_prefix.routes import route_for
from fla_layers.integrations.shared_prefix.scoring import Statistic, TreeScorer, default_chunk_size, entropy
from fla_layers.layers.checks import check_positive
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.models.shared_prefix.tree import PrefixTree, find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.runtime.checks import check_flags, check_integers


@overload
def shared_prefix_logprobs(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None = None, *, temperature: float = 1.0,
    chunk_size: int | None = None, logits_to_keep: int | None = None, return_entropy: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def shared_prefix_logprobs(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None = None, *, temperature: float = 1.0,
    chunk_size: int | None = None, logits_to_keep: int | None = None, return_entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def shared_prefix_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    chunk_size: int | None = None,
    logits_to_keep: int | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Log-probabilities with gradients, computing once what rows have in common at their start.

    Args:
        model: An `FLAForCausalLM`, or a Llama-style or hybrid model of transformers, possibly wrapped by PEFT, DDP or
            FSDP2. A model of transformers can serve no other thread during this call and its backward pass.
        input_ids: [B, T], in any order. The shared prefixes are found here.
        attention_mask: [B, T], zero at padding, which may lie anywhere.
        temperature: Divides the logits.
        chunk_size: How many tokens have logits at one time, forward and backward. None means an eighth of the tree's,
            and no more than make 2^27 logits, but at least 256, and on a GPU at least 1,024.
        logits_to_keep: Scores only the last so many columns of the batch, at most T - 1. The tokens before them, such
            as a prompt's, then get no logits.
        return_entropy: Whether to return the entropy of each token's distribution too, with gradients.

    Returns:
        [B, T - 1] in float32 (float64 if the model is). Column t is for `input_ids[:, t + 1]`, given the real tokens
        before it. It is 0 for padding and for a row's first real token. With `logits_to_keep`, the last so many
        columns of that. With `return_entropy`, a pair of such tensors: log-probabilities and entropies.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the model's feature that stands in the way.
    """
    check_batch(input_ids, attention_mask)
    check_flags(return_entropy=return_entropy)
    scored = None if logits_to_keep is None else _last_columns(logits_to_keep, *input_ids.shape)
    statistics = [entropy] if return_entropy else []
    scores, _ = score_tokens(model, input_ids, attention_mask, scored, statistics, temperature, chunk_size)
    return (scores[0], scores[1]) if return_entropy else scores[0]


def score_tokens(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    scored: Tensor | None,
    statistics: Sequence[Statistic],
    temperature: float = 1.0,
    chunk_size: int | None = None,
    autocast_head: bool = True,
) -> tuple[list[Tensor], PrefixTree]:
    """The log-probabilities followed by each of the `statistics`, all in the shape of `scored`, and the batch's tree.

    `scored` is a boolean mask over the last columns of a batch that `check_batch` has passed.
    """
    model = getattr(model, "_orig_mod", model)  # each tree has its own shapes, and compiled code skips new hooks
    inner = language_model(model)
    check_positive(temperature=temperature)
    check_can_score(model)
    device = input_ids.device
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.to(device).bool()
    if not mask.any():
        raise ValueError("attention_mask is all zeros, expected at least one token")
    tree = find_tree(input_ids, mask)
    vocab_size = inner.config.get_text_config(decoder=True).vocab_size
    # On a GPU, the embedding's own error would name nothing and end the process.
    if (highest := int(tree.tokens.max())) >= vocab_size:
        raise ValueError(f"input_ids holds {highest}, expected ids below the model's {vocab_size}")
    if chunk_size is None:
        chunk_size = default_chunk_size(tree, vocab_size, device)
    check_integers(1, chunk_size=chunk_size)

    route, walk = route_for(inner), TreeWalk(tree, device, keep_caches=False)
    backend: Any = inner.config.backend if isinstance(inner, FLAForCausalLM) else "auto"
    score = TreeScorer(tree, scored, statistics, temperature, chunk_size, backend, autocast_head)
    arguments = route.tree_arguments(walk, mask, longest=mask.shape[1])
    with route.installed():
        scores = DeferredHead(inner, score).call(model, input_ids=tree.tokens[None].to(device), **arguments)
    route.prepare_backward()
    return [scores[..., index].contiguous().to(device) for index in range(scores.shape[2])], tree


def _last_columns(logits_to_keep: int, rows: int, width: int) -> Tensor:
    check_integers(1, logits_to_keep=logits_to_keep)
    if logits_to_keep >= width:
        raise ValueError(f"logits_to_keep is {logits_to_keep}, expected less than the {width} columns of input_ids")
    return torch.ones(rows, logits_to_keep, dtype=torch.bool, device="cpu")


def check_can_score(model: nn.Module) -> None:
    check_adapters(model)
    for module in all_modules(model):
        if "prompt_encoder" in module._modules:
            raise refusal(model, "its adapter puts virtual tokens before the prompt")
        if hasattr(type(module), "create_position_ids_from_input_ids"):
            raise refusal(model, "its positions start after the pad id, as RoBERTa's do")
