"""The base of layers that sum up their past in a state of fixed size."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from fla_layers.layers.caches.recurrent import RecurrentCache, Tensors
from fla_layers.layers.checks import check_none
from fla_layers.layers.context_group import (
    ContextGroup,
    bare_group,
    histories_from_earlier_ranks,
    own_boundaries,
    recur_in_turns,
)
from fla_layers.layers.mixer import Mixer, keywords
from fla_layers.layers.parts.convolution import ShortConvolution, convolution_layout
from fla_layers.layers.parts.fusion import gated_read_out, plain_parameters
from fla_layers.layers.parts.positions import inverse, real_tokens_first, reorder
from fla_layers.runtime.backend import accumulator_dtype
from fla_layers.runtime.sequences import boundaries_of, sequence_lengths, to_device

_RECUR_OPTIONS = frozenset({"mask", "cu_seqlens", "output_final_state", "in_place", "process_group"})


def choose_form(
    chunked: Callable[..., Any], recurrent: Callable[..., Any], v: Tensor, state: Tensor | None, in_place: bool
) -> Callable[..., Any]:
    """The form of a recurrence's op that suits a call with the values `v`."""
    if v.shape[1] != 1:
        return chunked
    if in_place and state is not None and state.dtype == accumulator_dtype(v.dtype):
        return partial(recurrent, in_place=True)
    return recurrent


class RecurrentMixer(Mixer):
    """A subclass writes `project` and `recur`, and has the modules `g_norm` and `o_proj` for `read_out`.

    This class adds masks, packing, the short convolutions, the cache and, if the subclass sets `context_parallel`,
    the state's way from rank to rank.

    Attributes:
        convolutions: The names of `ShortConvolution` modules. The first filters the first of `project`'s inputs, and
            so on.
    """

    layer_type = "linear_attention"
    cache_type = RecurrentCache
    static_step = True
    runs_on_trees = True
    convolutions: tuple[str, ...] = ()

    _project_takes_norm: ClassVar[bool] = False
    _recur_lacks: ClassVar[frozenset[str]] = _RECUR_OPTIONS

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._project_takes_norm = "norm" in keywords(cls.project)
        cls._recur_lacks = _RECUR_OPTIONS - keywords(cls.recur)
        if "process_group" not in cls._recur_lacks and cls._recur_lacks & {"mask", "cu_seqlens"}:
            raise TypeError(f"{cls.__name__}.recur takes process_group, expected mask and cu_seqlens with it")

    def project(self, x: Tensor) -> tuple[Tensors, Tensor | None]:
        """Maps each token of [B, T, D] by itself to the recurrence's inputs, each [B, T, ...], and an output gate.

        The gate is [B, T, channels] or None. An override that names `norm` gets a module or None, to apply first.
        """
        raise NotImplementedError(f"{type(self).__name__} has no project method, expected one")

    def recur(self, inputs: Tensors, state: Any) -> tuple[Tensor, Any]:
        """Returns the output, [B, T, heads, size] or [B, T, channels], and the state after the last token.

        A state is a tensor [B, ...] or a tuple of several. The first is None, which must mean the same as zeros.

        With these two arguments the method sees only whole sequences: no masked token reaches the state, and packed
        documents come one at a time. For speed it may name any of these keywords, and then does their work itself:

            cu_seqlens: None, or the boundaries of sequences, perhaps empty, in one row. Each has a row of the state.
            mask: None, or [B, T], false at tokens that must leave the state as it is.
            output_final_state: If false, the state returned may be None.
            in_place: If true, the method may overwrite the state and return it. If false, it must leave it unchanged.
            process_group: None, or the ranks that hold the slices of the sequence. The first sequence in this slice
                continues the last one of the rank before.
        """
        raise NotImplementedError(f"{type(self).__name__} has no recur method, expected one")

    def read_out(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        """`o_proj(g_norm(heads) * silu(gate))`, in one fused op where it can. A layer may lack `g_norm`."""
        parts: Any = self._modules
        if "o_proj" not in parts:
            raise NotImplementedError(f"{type(self).__name__} has no o_proj, expected that module or its own read_out")
        return gated_read_out(heads, gate, parts.get("g_norm"), parts["o_proj"], self.backend)

    def mix(
        self,
        x: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        cache: RecurrentCache | None,
        *,
        process_group: ProcessGroup | ContextGroup | None = None,
        norm: nn.Module | None = None,
    ) -> Tensor:
        """Projections, convolutions, recurrence and read-out."""
        if self._project_takes_norm:
            inputs, gate = self.project(x, norm=norm)  # type: ignore[call-arg]
        else:
            inputs, gate = self.project(x if norm is None else norm(x))
        if not isinstance(inputs, tuple | list):
            raise TypeError(f"project returned inputs of type {type(inputs).__name__}, expected ((input, ...), gate)")
        recurrence = self._convolve_and_recur if self.convolutions else self._recur
        if cache is not None:
            heads = cache.advance(recurrence, inputs, mask, cu_seqlens)
        elif process_group is None:
            heads, _ = recurrence(inputs, mask, cu_seqlens, (), keep_state=False)
        else:
            cu_seqlens = None if cu_seqlens is None else own_boundaries(process_group, x, cu_seqlens)
            heads = self._across_ranks(inputs, mask, cu_seqlens, bare_group(process_group))
        return self.read_out(heads, gate)

    def _across_ranks(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, group: ProcessGroup
    ) -> Tensor:
        if self.convolutions:
            reaches = [getattr(self, name).width - 1 for name in self.convolutions]
            histories = histories_from_earlier_ranks(inputs[: len(reaches)], mask, cu_seqlens, reaches, group)
            inputs, _ = self._convolve(inputs, mask, cu_seqlens, histories, keep_state=False)
        if "process_group" in self._recur_lacks:
            _, blank = self._recur_on_nothing(inputs, None, ())
            return recur_in_turns(self._recur, inputs, mask, cu_seqlens, blank, group, list(self.parameters()))
        return self._recur(inputs, mask, cu_seqlens, (), keep_state=False, group=group)[0]

    def _convolve_and_recur(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, state: Tensors,
        *, keep_state: bool = True, in_place: bool = False,
    ) -> tuple[Tensor, Tensors]:  # fmt: skip
        """The state is the recurrence's, followed by each convolution's history."""
        count = len(self.convolutions)
        if 0 < len(state) <= count:
            raise ValueError(f"state has {len(state)} tensors, expected the recurrence's and {count} histories")
        inputs, histories = self._convolve(inputs, mask, cu_seqlens, state[-count:], keep_state, in_place)
        heads, state = self._recur(inputs, mask, cu_seqlens, state[:-count], keep_state=keep_state, in_place=in_place)
        return heads, (*state, *histories) if keep_state else ()

    def _convolve(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, histories: Tensors, keep_state: bool,
        in_place: bool = False,
    ) -> tuple[Tensors, Tensors]:  # fmt: skip
        modules = [getattr(self, name) for name in self.convolutions]
        # A hook or a subclass may read a history after the convolution has.
        is_plain = all(plain_parameters(*modules)) and all(type(x) is ShortConvolution for x in modules)
        layout = convolution_layout(inputs[0], mask, cu_seqlens, keep_state, in_place and is_plain)
        outputs, following = list(inputs), []
        for index, convolution in enumerate(modules):
            history = histories[index] if histories else None
            outputs[index], history = convolution(inputs[index], history, backend=self.backend, layout=layout)
            following.append(history)
        return tuple(outputs), tuple(following)

    def _recur(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor | None, state: Tensors,
        *, keep_state: bool = True, in_place: bool = False, group: ProcessGroup | None = None,
    ) -> tuple[Tensor, Tensors]:  # fmt: skip
        """Calls `recur`, and makes up for the keywords that it lacks."""
        options = dict(
            mask=mask, cu_seqlens=cu_seqlens, output_final_state=keep_state, in_place=in_place, process_group=group
        )
        if lacks := self._recur_lacks:
            if "cu_seqlens" in lacks and inputs[0].shape[1] == 0:
                return self._recur_on_nothing(inputs, cu_seqlens, state)
            if "mask" in lacks and mask is not None:
                return self._recur_on_real_tokens(inputs, mask, cu_seqlens, state, keep_state)
            if "cu_seqlens" in lacks and cu_seqlens is not None:
                return self._recur_on_each_document(inputs, mask, cu_seqlens, state)
            if "in_place" in lacks:  # it may change the state, or return views of one that is then overwritten
                state = tuple(map(Tensor.clone, state))
            options = {name: value for name, value in options.items() if name not in lacks}
        heads, final = self.recur(inputs, state[0] if len(state) == 1 else state or None, **options)
        if not keep_state:
            return heads, ()
        if not (isinstance(final, Tensor) or (isinstance(final, tuple) and len(final) > 1)):
            raise TypeError(f"recur returned a state of type {type(final).__name__}, expected a tensor or several")
        final = (final,) if isinstance(final, Tensor) else final
        rows = inputs[0].shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        for part in final:
            if not (isinstance(part, Tensor) and part.ndim and part.shape[0] == rows):
                found = list(part.shape) if isinstance(part, Tensor) else part
                raise ValueError(f"recur returned a state that holds {found}, expected tensors of shape [{rows}, ...]")
        return heads, final

    def _recur_on_nothing(self, inputs: Tensors, cu_seqlens: Tensor | None, state: Tensors) -> tuple[Tensor, Tensors]:
        """A token of zeros tells the shapes, and whether zeros can stand for the first state."""
        token = tuple(torch.cat([x[:, :0], x.new_zeros(len(x), 1, *x.shape[2:])], 1) for x in inputs)
        heads, final = self._recur(token, None, None, ())
        if not state:
            state = tuple(map(torch.zeros_like, final))
            for first, second in zip(final, self._recur(token, None, None, state)[1], strict=True):
                message = f"{type(self).__name__}.recur takes None for another state than zeros, expected the same"
                check_none(~first.isclose(second, rtol=0.01, atol=1e-6, equal_nan=True), message)
            if cu_seqlens is not None:
                state = tuple(x.repeat_interleave(len(cu_seqlens) - 1, 0) for x in state)
        return heads[:, :0], state

    def _recur_on_real_tokens(
        self, inputs: Tensors, mask: Tensor, cu_seqlens: Tensor | None, state: Tensors, keep_state: bool
    ) -> tuple[Tensor, Tensors]:
        batch, time = mask.shape
        if time == 1 and cu_seqlens is None:
            if keep_state and not state:
                _, state = self._recur_on_nothing(inputs, None, ())
            heads, final = self._recur(inputs, None, None, state, keep_state=keep_state)
            pairs = zip(final, state, strict=False)
            return heads, tuple(torch.where(mask.view(batch, *[1] * (new.ndim - 1)), new, old) for new, old in pairs)
        order = real_tokens_first(mask, cu_seqlens)
        inputs = tuple(reorder(x, order) for x in inputs)
        if not keep_state:
            return reorder(self._recur(inputs, None, cu_seqlens, state, keep_state=False)[0], inverse(order)), ()

        # Each sequence's masked tokens become a sequence of their own, whose state is thrown away.
        edges = torch.arange(batch + 1, device=mask.device) * time if cu_seqlens is None else cu_seqlens
        edges = to_device(edges, mask.device).long()
        ends = edges[:-1] + boundaries_of(mask.flatten())[edges].diff()
        halves = F.pad(torch.stack([ends, edges[1:]], 1).flatten(), (1, 0))
        packed, doubled = tuple(x.flatten(0, 1)[None] for x in inputs), tuple(x.repeat_interleave(2, 0) for x in state)
        heads, final = self._recur(packed, None, halves, doubled)
        return reorder(heads[0].unflatten(0, (batch, time)), inverse(order)), tuple(x[::2].clone() for x in final)

    def _recur_on_each_document(
        self, inputs: Tensors, mask: Tensor | None, cu_seqlens: Tensor, state: Tensors
    ) -> tuple[Tensor, Tensors]:
        lengths = sequence_lengths(inputs[0], cu_seqlens)
        documents = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
        masks = [None] * len(lengths) if mask is None else mask.split(lengths, 1)
        results = [
            self._recur(document, masks[row], None, tuple(x[row : row + 1] for x in state))
            for row, document in enumerate(documents)
        ]
        heads, finals = zip(*results, strict=True)
        return torch.cat(heads, 1), tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
