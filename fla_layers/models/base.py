"""What the decoder and the models with a head have in common."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)

from fla_layers.layers.mixer import Mixer, check_context_parallel
from fla_layers.layers.registry import is_shipped
from fla_layers.models.block import FLABlock, SwiGLU
from fla_layers.models.cache import FLACache
from fla_layers.models.config import FLAConfig
from fla_layers.models.remote_code import InstalledCode
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import check_flags

_INITIALISED = "_is_hf_initialized"  # transformers marks what it has loaded, and has `nn.init` leave that alone


class FLAPreTrainedModel(InstalledCode, PreTrainedModel):
    config: FLAConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules = ["FLABlock"]  # noqa: RUF012
    _skip_keys_device_placement = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, config: FLAConfig) -> None:
        if not isinstance(config, FLAConfig):
            raise TypeError(f"config is a {type(config).__name__}, expected an FLAConfig")
        super().__init__(config)

    def new_cache(self, rollback: int = 0) -> FLACache:
        """An empty cache that can forget up to `rollback` tokens."""
        return FLACache([mixer.new_cache(rollback) for mixer in self._mixers()])

    def set_backend(self, backend: Backend) -> None:
        """Chooses "auto", "triton" or "torch", for all layers."""
        check_backend(backend)
        self.config.backend = backend
        for module in (*self._mixers(), *(part for part in self.modules() if isinstance(part, Mixer | SwiGLU))):
            module.backend = backend

    def set_dense_warmup(self, dense: bool) -> None:
        """While it is on, the mixers with an indexer attend to all keys in reach. It is not saved."""
        check_flags(dense=dense)
        indexed = [mixer for mixer in self._mixers() if hasattr(mixer, "dense_warmup")]
        if dense and not indexed:
            raise ValueError("no mixer has an indexer to warm up, expected 'compressed_sparse' or 'minimax_sparse'")
        for mixer in indexed:
            mixer.dense_warmup = dense

    def check_context_parallel(self) -> None:
        """Raises a `ValueError` that names the first mixer which takes no `process_group`."""
        for mixer in self._mixers():
            check_context_parallel(mixer)

    def _mixers(self) -> list[Any]:
        return [module.mixer for module in self.modules() if isinstance(module, FLABlock)]

    def initialize_weights(self) -> None:
        """As in transformers, except that each mixer initialises its own parts."""
        for mixer in self.modules():
            for part in list(mixer.modules())[1:] if isinstance(mixer, Mixer) else ():
                vars(part)[_INITIALISED] = True
        super().initialize_weights()

    def _initialize_weights(self, module: Any, is_custom_code: bool = False) -> None:
        # `_init_weights` is not called for a module whose weights all belong to its parts.
        if isinstance(module, Mixer) and not getattr(module, _INITIALISED, False):
            module.initializer_range = self.config.initializer_range
            _initialise(module)
            vars(module)[_INITIALISED] = True
        super()._initialize_weights(module, is_custom_code)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _initialise(mixer: Any) -> None:
    """Gives a value to each tensor that was not loaded."""
    tensors = {name: x for name, x in _tensors(mixer).items() if not x.is_meta}
    unset = {name: x for name, x in tensors.items() if not getattr(x, _INITIALISED, False)}
    attributes = [
        (path, name)
        for path, part in mixer.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor) and value.is_meta
    ]
    if hasattr(mixer, "build_again") and (unset or attributes):
        new = mixer.build_again()
        if not is_shipped(type(new).reset_parameters):
            new.reset_parameters()
        for name, value in _tensors(new).items():
            if name in unset:
                _copy(value, unset[name])
        for path, name in attributes:
            setattr(mixer.get_submodule(path), name, getattr(new.get_submodule(path), name))
    elif unset:
        loaded = [(x, x.clone()) for name, x in tensors.items() if name not in unset]
        mixer.reset_parameters()
        for x, value in loaded:
            x.copy_(value)


def _copy(value: Tensor, target: Any) -> None:
    if hasattr(target, "device_mesh"):  # sharded by FSDP2; every rank takes its part of the first one's value
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.detach().to(target.dtype), target.device_mesh, target.placements)
    target.copy_(value)


@dataclass
class FLAModelOutput(BaseModelOutputWithPast):
    indexer_loss: Tensor | None = None


@dataclass
class FLACausalLMOutput(CausalLMOutputWithPast):
    indexer_loss: Tensor | None = None


@dataclass
class FLAClassifierOutput(SequenceClassifierOutput):
    indexer_loss: Tensor | None = None


@dataclass
class FLATokenClassifierOutput(TokenClassifierOutput):
    indexer_loss: Tensor | None = None
