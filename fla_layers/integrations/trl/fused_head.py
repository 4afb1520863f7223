"""Answers TRL's calls `model(..., labels=labels, fused_lm_head=True)` with one pass over the batch's prefix tree."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fla_layers.integrations.attributes import replaced
from fla_layers.integrations.shared_prefix.logprobs import score_tokens
from fla_layers.integrations.shared_prefix.refusals import check_batch, language_model
from fla_layers.integrations.shared_prefix.scoring import Statistic, entropy, without_gradient
from fla_layers.integrations.trl.hooks import moved
from fla_layers.integrations.trl.router_loss import load_balancing_loss, router_logits_of
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes
from fla_layers.ops.fused import IGNORED

# By TRL's names for them.
_STATISTICS: Mapping[str, Statistic] = {
    "entropy": entropy,
    "mean_logits": lambda logits, _: logits.mean(1, dtype=torch.float32),
    "is_top1": lambda logits, targets: logits.argmax(1) == targets,
    "log_sum_sq_probs": lambda logits, _: logits.softmax(1, torch.float32).square_().sum(1).log(),
}


class SharedHead:
    """Only the first call gets the `statistics`: a second one is for the reference."""

    def __init__(
        self,
        statistics: Sequence[str] = (),
        temperature: float = 1.0,
        trains_entropy: bool = False,
        in_float32: bool = False,
    ) -> None:
        self._statistics, self._trains_entropy = statistics, trains_entropy
        self._score = partial(score_tokens, temperature=temperature, autocast_head=not in_float32)
        self._calls = 0

    @contextmanager
    def answering(self, *models: nn.Module | None, calls: int = 1) -> Iterator[None]:
        """Raises unless at least so many `calls` come."""
        with ExitStack() as stack:
            for model in set(filter(None, models)):
                # Where `Module.compile` puts its code: outside all hooks and wrappers, which then see only the tree.
                stack.enter_context(replaced(model, "_compiled_call_impl", partial(self._call, model)))
            yield
        if self._calls < calls:
            raise moved(f"it called the model with fused_lm_head=True {self._calls} times and not {calls}")

    def _call(self, model: nn.Module, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        return self._answer(model, *args, **inputs) if fused_lm_head else model._call_impl(*args, **inputs)

    def _answer(
        self,
        model: nn.Module,
        input_ids: Tensor,
        *,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        output_router_logits: bool = False,
        use_cache: bool = False,
        **others: Any,
    ) -> SimpleNamespace:
        """It has only the fields that were computed, so that TRL cannot read another unnoticed."""
        for name in others:
            raise CannotSharePrefixes(f"the batch has {name}, expected only input_ids, attention_mask and labels")
        check_batch(input_ids, attention_mask)
        scored = labels != IGNORED
        if not torch.equal(labels, input_ids.masked_fill(~scored, IGNORED)):
            raise moved("its labels are other tokens than its input_ids")
        names = () if self._calls else self._statistics
        self._calls += 1
        trained = ("entropy",) if self._trains_entropy else ()
        statistics = [_STATISTICS[name] if name in trained else without_gradient(_STATISTICS[name]) for name in names]

        inner = language_model(model)
        with ExitStack() as stack:
            router_logits = stack.enter_context(router_logits_of(inner)) if output_router_logits else []
            (logprobs, *figures), tree = self._score(model, input_ids, attention_mask, scored[:, 1:], statistics)
        fields = {name: x if name in trained else x.detach() for name, x in zip(names, figures, strict=True)}
        if "is_top1" in fields:
            fields["is_top1"] = fields["is_top1"].bool()
        if "entropy" in fields and not trained and logprobs.requires_grad:
            fields["entropy"].requires_grad_().register_hook(_refuse_gradient)
        if output_router_logits:
            fields["aux_loss"] = load_balancing_loss(inner, router_logits, tree).to(logprobs.device)
        return SimpleNamespace(log_probs=logprobs, **fields)


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise CannotSharePrefixes(
        "the loss depends on the entropy, expected that only with GRPO's entropy_coef or use_adaptive_entropy"
    )
