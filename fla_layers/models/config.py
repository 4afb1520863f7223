"""The one config of all models."""

import math
import os
import warnings
from dataclasses import field, fields
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from fla_layers.layers.checks import check_positive
from fla_layers.layers.registry import MixerEntry, layer_type, registering_modules, with_defaults
from fla_layers.models.remote_code import AUTO_MAP, InstalledCode, write_stub
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import check_flags, check_integers

# Raise it when an earlier release would misread a config that this one saves.
FORMAT_VERSION = 1

# transformers reads these from a config without declaring them as fields.
_UNDECLARED_FIELDS = ("auto_map", "quantization_config", "tokenizer_class")


class FLAConfig(InstalledCode, PreTrainedConfig):
    """Sizes and options of a decoder whose blocks each hold a token mixer and a SwiGLU MLP.

    Args:
        mixers: Repeats to the depth. An entry is a name, or `{"type": name, **layer_arguments}`. See
            `register_mixer` for your own.
        intermediate_size: Width of the MLP. None means 2/3 of `hidden_ratio * hidden_size`, up to a multiple of 256.
        indexer_loss_weight: Multiplies the indexers' losses, which a training loss includes.
        backend: "auto", "triton" or "torch". It suits a machine, not a model, so it is not saved.
        return_logits: False makes a call with labels return no logits, and never hold them all. It is not saved.
        n_ctx: The context at which lm-evaluation-harness scores the model: by default no limit. Nothing else reads it.

    The fields from `num_heads` to `clamp_min` are the arguments of `GatedLinearAttention`. The other mixers take
    `num_heads`, `num_kv_heads` and `norm_eps` from them too, where they have such an argument.
    """

    model_type = "fla_layers"
    attribute_map: ClassVar[dict[str, str]] = {"num_attention_heads": "num_heads"}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]
    # lm-evaluation-harness cuts texts to 2,048 tokens unless it finds a length. Its other names are limits for
    # `generate` too. No machine can allocate this one, so its search for a batch size gives up at once and takes 1.
    n_ctx = 2**48

    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    mixers: list[MixerEntry] = field(default_factory=lambda: ["gla"])
    hidden_ratio: float = 4
    intermediate_size: int | None = None
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    indexer_loss_weight: float = 0.1

    num_heads: int = 4
    num_kv_heads: int | None = None
    expand_k: float = 0.5
    expand_v: float = 1.0
    feature_map: str | None = None
    use_short_conv: bool = False
    conv_size: int = 4
    conv_bias: bool = False
    share_conv_kernel: bool = False
    use_output_gate: bool = True
    elementwise_affine: bool = True
    norm_eps: float = 1e-6
    gate_logit_normalizer: float = 16
    gate_low_rank_dim: int = 16
    clamp_min: float | None = None

    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    use_cache: bool = True
    backend: Backend = "auto"
    return_logits: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_model_type(kwargs.get("model_type", self.model_type))
        self._check_format_version()
        check_integers(1, vocab_size=self.vocab_size, hidden_size=self.hidden_size)
        check_integers(1, num_hidden_layers=self.num_hidden_layers)
        check_positive(hidden_ratio=self.hidden_ratio, initializer_range=self.initializer_range)
        check_positive(indexer_loss_weight=self.indexer_loss_weight)
        self.intermediate_size = self.mlp_size
        check_integers(1, intermediate_size=self.intermediate_size)
        check_backend(self.backend)
        check_flags(return_logits=self.return_logits)
        self.mixers = self._complete_mixers(kwargs.pop("mixer_modules", None))
        super().__post_init__(**kwargs)
        check_integers(1, n_ctx=self.n_ctx)
        self._check_leftovers(kwargs)

    @property
    def mlp_size(self) -> int:
        """`intermediate_size`, or else the width that `hidden_ratio` gives."""
        if self.intermediate_size is not None:
            return self.intermediate_size
        return 256 * math.ceil(int(2 * self.hidden_size * self.hidden_ratio / 3) / 256)

    @property
    def layer_mixers(self) -> list[MixerEntry]:
        """One entry for each block."""
        mixers = self._complete_mixers()
        return [mixers[index % len(mixers)] for index in range(self.num_hidden_layers)]

    @property
    def layer_types(self) -> list[str]:
        """For each block, what transformers calls its kind of mixer."""
        return [layer_type(entry) for entry in self.layer_mixers]

    def to_dict(self) -> dict[str, Any]:
        saved = super().to_dict()
        del saved["backend"], saved["return_logits"]
        if modules := registering_modules(self.mixers):  # only to tell a user what to import
            saved["mixer_modules"] = modules
        return saved | {"mixers": self._complete_mixers(), "auto_map": AUTO_MAP | saved.get("auto_map", {})}

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)
        write_stub(save_directory)

    def _complete_mixers(self, modules: dict[str, str] | None = None) -> list[MixerEntry]:
        if not isinstance(self.mixers, list | tuple):
            raise TypeError(f"mixers is {self.mixers!r}, expected a list such as ['gla']")
        if not 1 <= len(self.mixers) <= self.num_hidden_layers:
            raise ValueError(
                f"mixers has {len(self.mixers)} entries, expected from 1 to num_hidden_layers={self.num_hidden_layers}"
            )
        return [with_defaults(entry, modules) for entry in self.mixers]

    def _check_model_type(self, found: str) -> None:
        """Many fields have the same names elsewhere, so transformers would only warn."""
        if found not in (self.model_type, FLAConfig.model_type):
            from_fla = found in ("gla", "gated_deltanet", "kda", "transformer")
            opener = "fla_layers.load_fla_checkpoint" if from_fla else "transformers' Auto classes"
            raise ValueError(f"model_type is {found!r}, expected {self.model_type!r}: open this model with {opener}")

    def _check_format_version(self) -> None:
        check_integers(1, format_version=self.format_version)
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"format_version is {self.format_version}, expected at most {FORMAT_VERSION}: "
                "a newer fla-layers saved this model, so upgrade the package to open it"
            )

    def _check_leftovers(self, kwargs: dict[str, Any]) -> None:
        """transformers keeps any keyword as an attribute, so a misspelt option would change nothing."""
        unknown = [
            name
            for name in kwargs
            if name in vars(self)
            and not (name.startswith("_") or name in _UNDECLARED_FIELDS or hasattr(FLAConfig, name))
        ]
        if not unknown:
            return
        # Other tools leave notes in saved configs, and such a model must still open.
        if self.transformers_version is not None:
            warnings.warn(f"The saved config has the unknown options {unknown}, which have no effect", stacklevel=2)
            return
        inherited = {option.name for option in fields(PreTrainedConfig)}
        options = [option.name for option in fields(self) if option.name not in inherited]
        raise ValueError(f"FLAConfig got the unknown options {unknown}, expected any of {options}")
