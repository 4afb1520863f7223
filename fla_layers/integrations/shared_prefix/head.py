"""Takes a model's output layer out of its forward pass, so that it can be applied to a few tokens at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from fla_layers.models.loss import has_sharded_parts, head_for_chunks
from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.runtime.backend import accumulator_dtype, autocast_is_on
from fla_layers.runtime.sequences import to_device

# Some models scale or soft-cap their logits, each under its own names. What becomes of these logits tells how.
_TINY, _HUGE = 2.0**-20, 2.0**40
_PROBES = (_TINY, _HUGE, -40.0, -1.0, 5.0)

Project = Callable[[Tensor], Tensor]  # hidden states [1, tokens, D] -> the model's logits [1, tokens, vocabulary]


class DeferredHead:
    """Makes a model return `reduce(project, hidden_states)` as its logits.

    That happens inside the call, where FSDP has the weights gathered and DDP sees which of them were used.
    """

    def __init__(self, inner: Any, reduce: Callable[[Project, Tensor], Tensor]) -> None:
        self._inner, self._head, self._reduce = inner, inner.get_output_embeddings(), reduce
        self._thread = get_ident()
        self._hidden: Tensor | None = None
        self._is_done = False
        if not isinstance(self._head, nn.Module):
            raise refusal(inner, "it names no output layer")
        # Ranks with more tokens would gather such weights more often, and wait for the others forever.
        is_sharded = has_sharded_parts(self._head) or hasattr(self._head, "_fsdp_wrapped_module")
        if is_sharded or any(hasattr(weight, "ds_id") for weight in self._head.parameters()):
            raise refusal(inner, "ZeRO-3, FSDP1 or a part's own FSDP2 gathers its output layer anew in each call")

    def call(self, model: nn.Module, **inputs: Any) -> Tensor:
        """What `reduce` makes of one forward pass. `model` is the one with the head, or a wrapper around it."""
        path = next(name for name, module in model.named_modules() if module is self._inner).split(".")
        with ExitStack() as hooks:
            hooks.enter_context(self._head.register_forward_pre_hook(self._before_head, prepend=True))
            hooks.enter_context(self._head.register_forward_hook(self._after_head))
            # The innermost of these that runs its hooks; PEFT calls `forward` directly.
            for module in {model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)}:
                hooks.enter_context(module.register_forward_hook(self._after_model, prepend=True))
            returned = model(**inputs, return_dict=True).logits
        # DDP may hand on a copy, which its backward pass has to go through, and FSDP a rounded one.
        is_same = returned is self._result or torch.equal(returned, self._result.to(returned))
        if not is_same or _changes_in_place(self._result):
            raise refusal(model, "a hook or a wrapper changes its logits")
        return returned if returned.dtype == self._result.dtype else self._result

    def _is_waiting(self) -> bool:
        return not self._is_done and get_ident() == self._thread

    def _before_head(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not self._is_waiting():
            return None
        if self._hidden is not None or len(args) != 1 or args[0].ndim != 3:
            raise refusal(self._inner, "it does not call its output layer once, with hidden states alone")
        self._hidden = hidden = args[0]
        # accelerate turns autocast on inside `forward`, so it is off again by the time of the hooks.
        device = hidden.device.type
        self._autocast = torch.autocast(device, torch.get_autocast_dtype(device), enabled=autocast_is_on(hidden))
        return (hidden[:, :0],)

    @torch.inference_mode(False)  # so that changes in place are counted
    def _after_head(self, head: nn.Module, args: tuple, logits: Tensor) -> Tensor | None:
        if not self._is_waiting():
            return None
        probes = torch.tensor(_PROBES, dtype=accumulator_dtype(logits.dtype), device="cpu")
        self._probes = to_device(probes, logits.device)[None, :, None].expand(1, -1, logits.shape[-1])
        self._sent = self._probes.clone()
        return self._sent

    def _after_model(self, model: nn.Module, args: tuple, output: Any) -> None:
        if not self._is_waiting():
            return
        self._is_done = True
        if self._hidden is None:
            raise refusal(self._inner, "it computes logits without calling its output layer, or is compiled")
        head, finish = head_for_chunks(self._head), self._logit_transform(output.logits)
        with self._autocast:
            self._result = output["logits"] = self._reduce(lambda hidden: finish(head(hidden)), self._hidden)
        if hasattr(self._head, "reshard"):
            self._head.reshard()

    def _logit_transform(self, results: Tensor) -> Callable[[Tensor], Tensor]:
        if results is self._sent and not _changes_in_place(results):  # known without waiting for the device
            return lambda logits: logits
        if results.requires_grad:
            raise refusal(self._inner, "it has trainable weights after its output layer")
        tiny, huge = results[0, :2, 0].tolist()
        scale = tiny / _TINY

        def finish(logits: Tensor) -> Tensor:
            if huge < scale * _HUGE / 2:
                return (logits * (scale / huge)).tanh() * huge
            return logits if scale == 1 else logits * scale

        expected = finish(self._probes).to(results)
        if results.shape != expected.shape or not torch.allclose(results, expected, rtol=1e-5, atol=0):
            raise refusal(self._inner, "it changes its output layer's logits by more than a scale and a soft cap")
        return finish


def _changes_in_place(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
