"""Load a saved model, and fit it to its tokenizer, the device and the flags."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from fla_layers.cli.adapters import base_of, check_same_base, merged, open_adapter
from fla_layers.cli.console import CommandError
from fla_layers.cli.data.tokenizing import start_token
from fla_layers.cli.flags import check_tokenizer_source
from fla_layers.cli.output_folder import LOG_NAME, read_log
from fla_layers.integrations import patch
from fla_layers.integrations.patching.families import is_hybrid
from fla_layers.models import FLAForCausalLM
from fla_layers.models.fla_checkpoint import is_fla_checkpoint, load_fla_checkpoint
from fla_layers.runtime.backend import Backend, uses_triton

OPTIONS_WITH_IDS = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
)


def load_saved(source: str, tokenizer: str | None = None, **model_options: Any) -> tuple[Any, PreTrainedTokenizerBase]:
    """Opens a model of ours, of fla's or of transformers', or an adapter merged into one.

    `tokenizer` is a folder or Hub id; None means its own.
    """
    loaded = tokenizer_for(source, tokenizer)  # before the weights, which may be a long download
    model = load_model(source, **model_options)
    if (ids := id_count(loaded)) > (vocab_size := model.config.get_text_config().vocab_size):
        whose = "its tokenizer" if tokenizer is None else f"the tokenizer {tokenizer}"
        raise CommandError(f"cannot load {source}: {whose} has {ids} ids and its model {vocab_size}")
    return model, loaded


def load_model(source: str, *, trainable_adapter: bool = False, **options: Any) -> Any:
    with naming_faults(source):
        if (base := base_of(source)) is None:
            return _load_whole(source, **options)
        check_same_base(source, base)
        with naming_faults(base.source, "its base model "):
            model = _load_whole(base.source, revision=base.revision, **options)
        with suppress(OSError):  # other programs save none beside an adapter
            model.generation_config = GenerationConfig.from_pretrained(source)
        if trainable_adapter:
            return open_adapter(model, source, trainable=True)
        # Merged into bfloat16 weights, a small update would be rounded away.
        return merged(open_adapter(model.float(), source))


def _load_whole(source: str, **options: Any) -> Any:
    return (load_fla_checkpoint if is_fla_checkpoint(source) else _load_complete)(source, **options)


def patch_if_hybrid(model: Any) -> None:
    if is_hybrid(model):
        try:
            patch(model)
        except ValueError as error:
            raise CommandError(str(error)) from error


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    check_tokenizer_source(source)
    with naming_faults(source, "the tokenizer "):
        return _load_with_vocabulary(source)


def has_vocabulary_of(source: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the model at `source` was saved with a tokenizer whose ids mean the same."""
    try:
        own = tokenizer_for(source, None)
    except CommandError:
        return False
    return own.get_vocab().items() <= tokenizer.get_vocab().items()


@torch.enable_grad()
def looks_ahead(model: Any) -> bool:
    """Encoders load as causal models too, and each family has its own option for attention in both directions.

    By gradients, which are zero in any precision where a difference of logits would be rounding noise.
    """
    embedded: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep):
        logits = model.eval()(input_ids=torch.arange(3, 7, device=model.device)[None], use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits[0, :2].float().square().sum(), embedded[0])
    sizes = gradient.flatten(0, -2).float().norm(dim=1)
    return bool(sizes[-2:].max() > 1e-5 * sizes.max())


def declared_positions(model: Any) -> float:
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limit = next(filter(None, (getattr(model.config.get_text_config(), name, None) for name in names)), None)
    return limit if limit and limit > 0 else math.inf


def position_limit(model: Any) -> float:
    """Beyond it, learned positions do not exist and rotary ones give nonsense, unless they are scaled to reach on."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    scale = rope["factor"] if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor") else 1
    limit = declared_positions(model)
    return int(limit * scale) if limit < math.inf else limit


def attention_span(model: FLAForCausalLM) -> float:
    """The most tokens that a softmax block looks across, or 0 if there is none."""
    spans: list[float] = [0]
    for kind, block in zip(model.config.layer_types, model.model.layers, strict=True):
        if kind == "sliding_attention":
            spans.append(getattr(block.mixer, "window", None) or math.inf)
        elif kind != "linear_attention":
            spans.append(math.inf)
    return max(spans)


def record_trained_length(model: Any, length: int) -> None:
    """Softmax attention fails at distances that it was not trained on, so lm-evaluation-harness must stop there."""
    if isinstance(model, FLAForCausalLM) and length < attention_span(model):
        model.config.n_ctx = max(length, vars(model.config).get("n_ctx", 0))


def load_trained_length(source: str) -> int | None:
    """The longest sequence that the model was trained on. None for a model that `train` did not save."""
    try:
        file = cached_file(source, LOG_NAME)
    except OSError:
        return None
    log = read_log(Path(file)) if file else {}
    return log.get("trained_length") or log.get("settings", {}).get("sequence_length")


def tokenizer_for(source: str, tokenizer: str | None) -> PreTrainedTokenizerBase:
    """The one that `tokenizer` names, or else that of the model at `source`."""
    with naming_faults(source):
        # Left to read fla's config, transformers would warn that it does not know the model.
        config = PreTrainedConfig() if base_of(source) is None and is_fla_checkpoint(source) else None
    return load_own_tokenizer(source, config) if tokenizer is None else load_tokenizer(tokenizer)


def load_own_tokenizer(source: str, config: PreTrainedConfig | None) -> PreTrainedTokenizerBase:
    with naming_faults(source, "the tokenizer of ", advice=" (--tokenizer can name another)"):
        return _load_with_vocabulary(source, config)


def _load_with_vocabulary(source: str, config: PreTrainedConfig | None = None) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
    # Where the vocabulary file is missing, transformers makes a tokenizer that knows only its special tokens.
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ValueError("it holds no vocabulary for a tokenizer")
    return tokenizer


def _load_complete(source: str, **model_options: Any) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=False, output_loading_info=True, **model_options
    )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"its weights lack {missing[0]} ({len(missing)} missing in all)")
    # Other models' files may hold heads that go unused by design.
    unused = sorted(key for key in loading["unexpected_keys"] if key.startswith(f"{model.base_model_prefix}."))
    if unused and isinstance(model, FLAForCausalLM):
        raise ValueError(f"its config has no place for the weight {unused[0]} ({len(unused)} unused in all)")
    keep_attention_cap(model)
    return model


def keep_attention_cap(model: Any) -> None:
    """In older releases, the default attention leaves the cap out without a word."""
    if getattr(model.config, "attn_logit_softcapping", None) and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")


def id_count(tokenizer: PreTrainedTokenizerBase) -> int:
    """More than `len(tokenizer)` if its ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


@contextmanager
def naming_faults(source: str, what: str = "", advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries underneath share no narrower type for a damaged file
        where = source if Path(source).exists() else f"{source}, which is no folder here, from the Hub"
        raise CommandError(f"cannot load {what}{where}: {error}{advice}") from error


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def resolve_device(name: str | None) -> torch.device:
    """The device that --device names, or else the best. It becomes the current one, on which kernels launch."""
    best = best_device()
    if name is None or name == "cpu":
        return torch.device(name or best)
    present = [] if best.type == "cpu" else [f"{best.type}:{n}" for n in range(torch.accelerator.device_count())]
    if name not in (best.type, *present):
        raise CommandError(f"--device is {name!r}, expected one that this machine has: {', '.join(['cpu', *present])}")
    if (device := torch.device(name)).index is not None:
        torch.accelerator.set_device_index(device.index)
    return device


def resolve_precision(precision: str, device: torch.device) -> str:
    gpu_has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return "bfloat16" if gpu_has_bfloat16 else "float32"
    if precision == "bfloat16" and device.type == "cuda" and not gpu_has_bfloat16:
        raise CommandError("this GPU has no bfloat16; pass --precision float32")
    return precision


def resolve_backend(backend: Backend, device: torch.device) -> str:
    try:
        return "triton" if uses_triton(backend, torch.empty(0, device=device)) else "torch"
    except ValueError as error:
        raise CommandError(str(error)) from None


def forget_token_ids(model: Any) -> None:
    """For a tokenizer with another vocabulary, in which they would stand for other tokens."""
    for option in OPTIONS_WITH_IDS:
        setattr(model.generation_config, option, None)
    model.config.get_text_config().eos_token_id = None
    _set_padding_token(model, None)


def _set_padding_token(model: Any, token: int | None) -> None:
    model.generation_config.pad_token_id = token
    # In transformers' models it freezes an embedding, so a resumed run would differ from this one.
    if isinstance(model, FLAForCausalLM):
        model.config.pad_token_id = token


def record_training_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Name in both configs the tokens that training starts and ends a document with."""
    if tokenizer.pad_token_id is not None:
        _set_padding_token(model, tokenizer.pad_token_id)
    for config in (model.config.get_text_config(), model.generation_config):
        config.bos_token_id = start_token(tokenizer)
        # A list that has it is meant for this tokenizer, as a chat model's with its end of turn.
        if tokenizer.eos_token_id not in _as_list(getattr(config, "eos_token_id", None)):
            config.eos_token_id = tokenizer.eos_token_id


def end_ids(model: Any, tokenizer: PreTrainedTokenizerBase, own_tokenizer: bool) -> list[int]:
    """What ends a generated text: the tokenizer's end-of-text token, and those that the model names."""
    ids = _as_list(model.generation_config.eos_token_id)
    if not own_tokenizer:  # fla's default of 2 is "#" to GPT-2's tokenizer
        ids = [each for each in ids if each in tokenizer.added_tokens_decoder]
    return list(dict.fromkeys(ids + _as_list(tokenizer.eos_token_id)))


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
