"""Build a preset or load a saved model, with its tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.presets import Preset
from fla_layers.models import FLAConfig, FLAForCausalLM


def build_preset(preset: Preset) -> tuple[FLAForCausalLM, PreTrainedTokenizerBase]:
    tokenizer = byte_tokenizer()
    from_tokenizer = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    return FLAForCausalLM(FLAConfig(**from_tokenizer | preset.config)), tokenizer


def load_saved(source: str, **model_options: Any) -> tuple[Any, PreTrainedTokenizerBase]:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True, **model_options
        )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the libraries underneath share no narrower type for a damaged file
        where = source if Path(source).exists() else f"{source}, which is no folder here, from the Hub"
        raise CommandError(f"cannot load {where}: {error}") from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise CommandError(f"cannot load {source}: its weights lack {missing[0]} ({len(missing)} missing in all)")
    if len(tokenizer) > model.config.vocab_size:
        raise CommandError(
            f"cannot load {source}: its tokenizer has {len(tokenizer)} ids and its model {model.config.vocab_size}"
        )
    return model, tokenizer
