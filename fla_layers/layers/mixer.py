"""The interface of every layer that mixes tokens."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fla_layers.layers.caches.base import LayerCache, advancing
from fla_layers.layers.checks import boolean_mask
from fla_layers.layers.context_group import ContextGroup, check_slice_call
from fla_layers.layers.parts.positions import zero_masked
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import (
    FLOAT_DTYPES,
    check_boundaries,
    check_boundaries_layout,
    check_dtype,
    check_flags,
    check_integers,
    check_shape,
)

# Nothing can check these claims, so a subclass that overrides one of their methods has to make them again.
_CLAIMS = {
    "context_parallel": ("forward", "mix", "project", "recur", "read_out"),
    "runs_on_trees": ("forward", "mix", "new_cache", "cache_type"),
}


def keywords(method: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(method).parameters)


class Mixer(nn.Module):
    """A layer that maps [B, T, D] to [B, T, D]. A subclass writes `mix` and `new_cache`, and says what it can do.

    Args:
        hidden_size: Size of the input and output vectors.
        backend: "auto", "triton" or "torch". The attribute of that name may be changed at any time.

    Attributes:
        layer_type: What transformers calls this kind of layer. With a `window`, full attention counts as sliding.
        config_options: The arguments that default to the `FLAConfig` field of the same name, if the class has them.
        cache_type: The class of what `new_cache` returns.
        static_step: After `cache.reserve`, each one-token call runs the same kernels on the same memory, so a CUDA
            graph can replay it.
        context_parallel: It takes `process_group`. A subclass that changes the computation must say so again.
        runs_on_trees: Tokens meet only in the cache's `advance`, or its `positions_of` and `attend`, so one call serves
            a whole tree of shared prefixes. Other mixers are called for each level. A subclass that overrides
            `forward`, `mix`, `new_cache` or `cache_type` must say so again.
        has_auxiliary_loss: `mix` takes `return_indexer_loss` and `indexer_loss_mask`, and models add that loss.
        looks_ahead: A token sees later ones, so the layer cannot be part of a language model.
        no_weight_decay: The names of its parameters that `fla-layers train` does not decay, beside biases and norms.
        initializer_range: In a model, the config's. See `init_projections`.
    """

    layer_type: ClassVar[str] = "full_attention"
    config_options: ClassVar[tuple[str, ...]] = ("num_heads", "num_kv_heads", "norm_eps")
    cache_type: ClassVar[type[LayerCache]] = LayerCache
    static_step = False
    context_parallel = False
    runs_on_trees = False
    has_auxiliary_loss = False
    looks_ahead = False
    no_weight_decay: tuple[str, ...] = ()
    initializer_range: float | None = None

    # What the signatures of a subclass allow a model to pass.
    takes_norm = False
    takes_loss_options = True
    _is_new = False  # so that resetting its parts would only undo what `__init__` did to them

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for claim, methods in _CLAIMS.items():
            if claim not in vars(next(base for base in cls.__mro__ if vars(base).keys() & {claim, *methods})):
                setattr(cls, claim, False)
        cls.takes_norm = "norm" in keywords(cls.mix) & keywords(cls.forward)
        cls.takes_loss_options = {"return_indexer_loss", "indexer_loss_mask"} <= keywords(cls.forward)

    def __init__(self, hidden_size: int, *, backend: Backend = "auto") -> None:
        super().__init__()
        check_integers(1, hidden_size=hidden_size)
        check_backend(backend)
        self.hidden_size, self.backend = hidden_size, backend

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: LayerCache | None = None,
        *,
        process_group: ProcessGroup | ContextGroup | None = None,
        norm: nn.Module | None = None,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
    ) -> Any:
        """Maps [B, T, D] to [B, T, D].

        Args:
            attention_mask: [B, T], zero at the tokens of this call to skip. Their output is zero.
            cu_seqlens: [documents + 1] boundaries of the documents packed in a batch of one row.
            cache: From `new_cache`. The call continues from it and advances it; document n continues row n.
            process_group: Its ranks hold consecutive slices of `x` and the mask; `cu_seqlens` covers them all.
            norm: Applied to `x` first. Given a block's RMS norm, the layer need not keep that norm's output.
            return_indexer_loss: With an auxiliary loss, returns `(output, loss)`. The loss is a mean over the unmasked
                tokens. Otherwise a sparse layer's indexer gets its gradient in any backward pass through the output.
            indexer_loss_mask: [B, T], zero at more tokens to leave out of that mean.
        """
        # Decoding is bound by the host, so the usual case calls no checking function.
        if not (isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and x.ndim == 3 and x.shape[2] == self.hidden_size):
            check_dtype("x", x)
            check_shape("x", x, batch=None, time=None, hidden_size=self.hidden_size)
        if cu_seqlens is not None:
            (check_boundaries if process_group is None else check_boundaries_layout)("cu_seqlens", cu_seqlens, x)
        if cache is not None and not (isinstance(cache, self.cache_type) or getattr(cache, "is_tree", False)):
            raise TypeError(f"cache is a {type(cache).__name__}, expected the result of this layer's new_cache()")

        options: dict[str, Any] = {}
        if process_group is not None:
            check_context_parallel(self)
            check_slice_call(process_group, x, with_cache=cache is not None)
            options["process_group"] = process_group
        if return_indexer_loss is not False or indexer_loss_mask is not None:
            check_flags(return_indexer_loss=return_indexer_loss)
            if not self.has_auxiliary_loss:
                name = "return_indexer_loss" if return_indexer_loss else "indexer_loss_mask"
                raise TypeError(f"{name} came to {type(self).__name__}, expected a layer with an auxiliary loss")
            scored = None if indexer_loss_mask is None else boolean_mask(indexer_loss_mask, x, "indexer_loss_mask")
            options.update(return_indexer_loss=return_indexer_loss, indexer_loss_mask=scored)
        mask = None
        if attention_mask is not None:
            mask = boolean_mask(attention_mask, x)
            x = zero_masked(x, mask)
        if norm is not None and self.takes_norm:
            options["norm"] = norm
        elif norm is not None:
            x = norm(x)

        with advancing(cache):
            output: Any = self.mix(x, mask, cu_seqlens, cache, **options)
            if return_indexer_loss and not isinstance(output, tuple):
                raise TypeError(f"mix returned a {type(output).__name__}, expected (output, loss) in this call")
            if mask is None:
                return output
            return (zero_masked(output[0], mask), output[1]) if return_indexer_loss else zero_masked(output, mask)

    def mix(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, cache: Any) -> Any:
        """The layer's own work, on checked arguments. If it raises, the cache is put back.

        `mask` is boolean. `x` is zero at masked tokens, which must change nothing; their output is then zeroed. The
        keywords of `forward` come only in calls that use them, and `norm` only if this method names it.
        """
        raise NotImplementedError(f"{type(self).__name__} has no mix method, expected one")

    def new_cache(self, rollback: int = 0) -> Any:
        """An empty cache that can forget up to `rollback` tokens."""
        if self.cache_type is LayerCache:
            raise NotImplementedError(
                f"{type(self).__name__} has no cache, expected a cache_type or a new_cache method, or use_cache=False"
            )
        return self.cache_type(rollback)

    def reset_parameters(self) -> None:
        """Initialises every submodule anew. Extend it for parameters and buffers of the layer's own."""
        if not self._is_new:
            _reset_parts(self, self.initializer_range)

    def init_projections(self) -> None:
        """In a model, draws the linear layers made so far from N(0, `initializer_range`), with biases of zero."""
        for module in self.modules():
            _init_projection(module, self.initializer_range)

    @property
    def indexer_learns(self) -> bool:
        """Whether the auxiliary loss has weights to train."""
        return self.has_auxiliary_loss and any(weight.requires_grad for weight in self.parameters())


def check_context_parallel(mixer: nn.Module) -> None:
    if not getattr(mixer, "context_parallel", False):
        name = getattr(mixer, "registered_as", type(mixer).__name__)
        raise ValueError(
            f"context parallelism came with the mixer {name!r}, expected one whose class sets context_parallel = True"
        )


def _reset_parts(module: nn.Module, std: float | None) -> None:
    for part in module.children():
        _reset_parts(part, std)
        if not _init_projection(part, std) and callable(reset := getattr(part, "reset_parameters", None)):
            reset()


def _init_projection(module: Any, std: float | None) -> bool:
    """Returns whether it did: only for a projection, and only in a model."""
    if std is None or not (isinstance(module, nn.Linear) or getattr(module, "is_projection", False)):
        return False
    nn.init.normal_(module.weight, std=std)
    if getattr(module, "bias", None) is not None:
        nn.init.zeros_(module.bias)
    return True
