"""Next-token log-probabilities of a padded batch, from one pass over the tree of its shared prefixes."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fla_layers.layers.checks import check_positive
from fla_layers.layers.parts.positions import inverse
from fla_layers.models.shared_prefix.head import DeferredHead, Project
from fla_layers.models.shared_prefix.refusals import all_modules, check_batch, language_model, refusal
from fla_layers.models.shared_prefix.routes import route_for
from fla_layers.models.shared_prefix.tree import PrefixTree, find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.checks import check_integers
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.sequences import to_device


def shared_prefix_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    chunk_size: int | None = None,
) -> Tensor:
    """Log-probabilities with gradients, computing once what rows have in common at their start.

    Args:
        model: An `FLAForCausalLM` or a Llama-style model of transformers, possibly wrapped by PEFT, DDP or FSDP2. A
            Llama-style model can serve no other thread during this call and its backward pass.
        input_ids: [B, T], in any order. The shared prefixes are found here.
        attention_mask: [B, T], zero at padding, which may lie anywhere.
        temperature: Divides the logits.
        chunk_size: How many tokens have logits at one time, forward and backward. None means an eighth of the tree's,
            but at least 256, and no more than make 2^27 logits.

    Returns:
        [B, T - 1] in float32 (float64 if the model is). Column t is for `input_ids[:, t + 1]`, given the real tokens
        before it. It is 0 for padding and for a row's first real token.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the model's feature that stands in the way.
    """
    model = getattr(model, "_orig_mod", model)  # each tree has its own shapes, and compiled code skips new hooks
    inner = language_model(model)
    check_batch(input_ids, attention_mask)
    check_positive(temperature=temperature)
    _check_positions_count_from_zero(model)
    device = input_ids.device
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.to(device).bool()
    if not mask.any():
        raise ValueError("attention_mask is all zeros, expected at least one token")
    tree = find_tree(input_ids, mask)
    vocab_size = inner.config.get_text_config(decoder=True).vocab_size
    # On a GPU, the embedding's own error would name nothing and end the process.
    if (highest := int(tree.tokens.max())) >= vocab_size:
        raise ValueError(f"input_ids holds {highest}, expected ids below the model's {vocab_size}")
    if chunk_size is None:  # small chunks cost time on the host, and large ones memory
        chunk_size = max(min(ceil_div(len(tree.tokens), 8), 2**27 // vocab_size), 256)
    check_integers(1, chunk_size=chunk_size)

    route, walk = route_for(inner), TreeWalk(tree, device, keep_caches=False)
    score = partial(_score_tree, tree=tree, places=tree.places.cpu(), temperature=temperature, chunk_size=chunk_size)
    arguments = route.tree_arguments(walk, mask, longest=mask.shape[1])
    with route.installed():
        logprobs = DeferredHead(inner, score).call(model, input_ids=tree.tokens[None].to(device), **arguments)
    route.prepare_backward()
    return logprobs.to(device)


def _check_positions_count_from_zero(model: nn.Module) -> None:
    for module in all_modules(model):
        if "prompt_encoder" in module._modules:
            raise refusal(model, "its adapter puts virtual tokens before the prompt")
        if hasattr(type(module), "create_position_ids_from_input_ids"):
            raise refusal(model, "its positions start after the pad id, as RoBERTa's do")


def _score_tree(
    project: Project, hidden: Tensor, tree: PrefixTree, places: Tensor, temperature: float, chunk_size: int
) -> Tensor:
    """Scores each token of the tree by the logits of its parent, and hands the scores out to the batch's `places`."""
    real = places[places >= 0]
    parents = torch.empty_like(tree.tokens).index_put_((real,), real.roll(1)).masked_fill_(tree.positions == 0, -1)
    # In their parents' order, the tokens that one chunk of logits predicts are neighbours. First tokens lead.
    parents, order = parents.sort(stable=True)
    counts = torch.bincount(parents // chunk_size + 1, minlength=1 + ceil_div(len(parents), chunk_size)).tolist()
    (_, *rows), (_, *tokens) = (
        to_device(x, hidden.device).split(counts) for x in (parents % chunk_size, tree.tokens[order])
    )

    score = partial(_score_chunk, project, temperature)
    if torch.is_grad_enabled():
        score = partial(checkpoint, score, use_reentrant=False)
    scores = [score(*chunk) for chunk in zip(hidden.split(chunk_size, 1), rows, tokens, strict=True)]
    table = F.pad(torch.cat(scores), (counts[0], 0))
    slots = torch.where(places >= 0, inverse(order)[places], 0)[:, 1:]
    # Unlike indexing, this adds up the gradients of a shared token in a fixed order.
    return F.embedding(to_device(slots, table.device), table[:, None]).squeeze(2)


def _score_chunk(project: Project, temperature: float, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    logits = project(hidden)
    dtype = accumulator_dtype(logits.dtype)
    logprobs = (logits if temperature == 1 else logits.to(dtype) / temperature).log_softmax(2, dtype)
    # The backward pass of indexing would sort.
    return logprobs.flatten().gather(0, tokens.add(rows, alpha=logits.shape[2]).to(logits.device))
