"""The next-token loss, from all logits or from a few at a time."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fla_layers.layers.checks import check_none
from fla_layers.layers.parts.fusion import plain_matrix
from fla_layers.ops.fused import IGNORED, cross_entropy, linear_cross_entropy
from fla_layers.runtime.backend import Backend
from fla_layers.runtime.sequences import to_device


def shifted(labels: Tensor) -> Tensor:
    return F.pad(labels, (0, 1), value=IGNORED)[:, 1:]


def within_documents(labels: Tensor, starts: Tensor, count: Tensor | int | None) -> tuple[Tensor, Tensor | None]:
    """Leaves out the labels at `starts`, on which the document before would be scored, also from their `count`."""
    kept = labels.masked_fill(starts.to(labels.device), IGNORED)
    if count is None:
        return kept, None
    count = to_device(torch.as_tensor(count), labels.device)
    scored, is_changed = (kept[:, 1:] != IGNORED).sum(), (kept != labels)[:, 1:].any()
    check_none(
        is_changed & (count > (labels != IGNORED).sum()),
        "labels has a packed document's first token, expected -100 there: it is not scored, but num_items_in_batch "
        "covers other batches too and may count it",
    )
    return kept, torch.where(is_changed, count.clamp_max(scored), count)


def summed_loss(logits: Tensor, targets: Tensor, backend: Backend, scale: float = 1) -> Tensor:
    return cross_entropy(logits if scale == 1 else logits * scale, targets.to(logits.device), backend=backend).sum()


def summed_loss_in_chunks(
    head: Any, hidden: Tensor, targets: Tensor, vocab_size: int, backend: Backend, scale: float = 1
) -> Tensor:
    """`scale` multiplies the logits. A head that is more than a matrix runs again in the backward pass."""
    weight = plain_matrix(head)
    if weight is not None:
        hidden = hidden if scale == 1 else hidden * scale
        return linear_cross_entropy(hidden, weight, targets.to(hidden.device), backend=backend)
    # FSDP2's hooks must run once. Other hooks, or parts that are units too, cannot be run without them.
    is_sharded = hasattr(head, "unshard")
    if has_sharded_parts(head) or (is_sharded and len(head._forward_pre_hooks) + len(head._forward_hooks) > 2):
        return summed_loss(head(hidden), targets, backend, scale)
    if is_sharded:
        head(hidden[:, :0])
    project = head_for_chunks(head)

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        return summed_loss(project(hidden), targets, backend, scale)

    # A chunk's logits are about as large as an MLP's activations. All ranks and all lengths get as many chunks.
    count = max(vocab_size // (4 * hidden.shape[2]) + 1, 2)
    chunks = (x.flatten(0, 1)[None].tensor_split(count, 1) for x in (hidden, targets))
    run = partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
    total = torch.stack([run(*chunk) for chunk in zip(*chunks, strict=True)]).sum()
    if is_sharded:
        head.reshard()
    return total


def has_sharded_parts(head: nn.Module) -> bool:
    """Whether a submodule is an FSDP2 unit of its own."""
    _, *parts = head.modules()
    return any(hasattr(part, "unshard") for part in parts)


def head_for_chunks(head: Any) -> Callable[[Tensor], Tensor]:
    """Calls an output layer on one chunk of tokens, also when a checkpoint repeats that call."""
    is_sharded = hasattr(head, "unshard")
    if torch.compiler.is_compiling() and not is_sharded:
        return head
    weights: dict[str, Tensor] = {} if is_sharded else dict(head.named_parameters())

    def project(hidden: Tensor) -> Tensor:
        if is_sharded:
            # FSDP2's hooks would communicate for each chunk, and ranks may differ in their number of chunks.
            head.unshard()
            return head.forward(hidden)
        if all(map(is_, head.parameters(), weights.values())):
            return head(hidden)
        return functional_call(head, weights, hidden)  # the caller's `functional_call` has put the old weights back

    return project


def averaged(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """`count` None means the number of labels. Without any, the loss is NaN and its gradients are zero."""
    labelled = (targets != IGNORED).sum().to(total.device)
    count = labelled if count is None else count
    return total.where(labelled > 0, total.detach()) / (count.to(total.device) if isinstance(count, Tensor) else count)


def indexer_share(counted: Tensor, attention_mask: Tensor | None, labels: Tensor | int, like: Tensor) -> Tensor:
    """Turns the indexers' mean into their sum, divided by the same number of labels as the head's loss."""
    if attention_mask is not None:
        # After left padding, the first label is scored on a masked token, which the mean leaves out.
        counted = counted & attention_mask[:, attention_mask.shape[1] - counted.shape[1] :].to(counted)
    return counted.sum().to(like) / torch.as_tensor(labels).to(like.device)
