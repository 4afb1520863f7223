"""The model that a run starts from or resumes with: built or loaded, checked against the flags, and set up to train."""

import argparse
from copy import copy
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedTokenizerBase, set_seed

from fla_layers.cli.adapters import add_adapter, base_of
from fla_layers.cli.configs import build_from_config, build_preset
from fla_layers.cli.console import CommandError, report
from fla_layers.cli.flags import is_bare_config
from fla_layers.cli.loading import (
    forget_token_ids,
    has_vocabulary_of,
    load_model,
    load_saved,
    load_tokenizer,
    looks_ahead,
    naming_faults,
    position_limit,
    record_training_tokens,
)
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import Checkpoint
from fla_layers.cli.training.settings import flag_of
from fla_layers.integrations import patch
from fla_layers.integrations.patching.families import FAMILIES
from fla_layers.integrations.patching.recognition import fixed_rope_length
from fla_layers.models import FLAForCausalLM
from fla_layers.models.compat import enable_checkpointing

ONLY_FOR_OURS = {"backend": "auto", "dense_warmup_steps": 0, "context_parallel": 1}


def starting_model(
    settings: argparse.Namespace, resumed: Checkpoint | None, precision: str
) -> tuple[Any, PreTrainedTokenizerBase]:
    """With --lora, the model is inside PEFT's wrapper."""
    set_seed(settings.seed)
    # Small updates would be rounded away in bfloat16, which frozen weights may stay in.
    dtype = "auto" if settings.lora and precision == "bfloat16" else torch.float32
    if resumed is None:
        model, tokenizer = _first_model(settings, dtype)
    elif settings.lora:
        model = load_model(str(resumed.folder), trainable_adapter=True, dtype=dtype)
        tokenizer = load_tokenizer(str(resumed.folder))
    else:
        model, tokenizer = load_saved(str(resumed.folder), dtype=dtype)
    inner = without_adapter(model)
    if getattr(inner.config, "quantization_config", None):
        raise CommandError(f"--model {settings.model} is quantized, expected weights in floating point")
    if tokenizer.eos_token_id is None:
        raise CommandError("the tokenizer has no end-of-text token to end a document with")
    record_training_tokens(inner, tokenizer)
    inner.config.return_dict = True
    _copy_out_of_files(model)
    if isinstance(inner, FLAForCausalLM):
        _set_up_ours(inner, settings)
    else:
        _set_up_other(inner, settings)
    if settings.lora and resumed is None:
        model = add_adapter(model, settings.lora, settings.model)
    if settings.gradient_checkpointing:
        if not inner.supports_gradient_checkpointing:
            raise CommandError(f"--model {settings.model} does not support --gradient-checkpointing")
        enable_checkpointing(inner)
    return model, tokenizer


def without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def runs_on_our_ops(model: Any) -> bool:
    """Whether it is ours or for `patch`. Only those take shifted labels, and give a loss without all logits."""
    return isinstance(without_adapter(model), FLAForCausalLM) or model.config.model_type in FAMILIES


def keeps_documents_apart(model: Any, length: int) -> bool:
    """Whether a sequence may hold several. Some rotary frequencies change past a length, for the whole sequence."""
    return runs_on_our_ops(model) and (fixed_rope_length(model.get_decoder()) or length) >= length


def _first_model(settings: argparse.Namespace, dtype: Any) -> tuple[Any, PreTrainedTokenizerBase]:
    source = settings.model
    if source in PRESETS:
        return build_preset(PRESETS[source], settings.tokenizer)
    if is_bare_config(source):
        return build_from_config(source, settings.tokenizer)
    with naming_faults(source):
        is_adapter = base_of(source) is not None
    if settings.lora and is_adapter:
        raise CommandError(
            f"--model {source} is an adapter already; extend its run with --resume, or leave --lora out to train all"
            " weights"
        )
    model, tokenizer = load_saved(source, settings.tokenizer, dtype=dtype)
    if settings.tokenizer is not None and not has_vocabulary_of(source, tokenizer):
        forget_token_ids(model)
    return model, tokenizer


def _copy_out_of_files(model: nn.Module) -> None:
    """Loaded weights map their file, which the run may delete. Its space would stay taken, and on NFS its folder."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(torch.float32 if tensor.dtype == torch.float16 else tensor.dtype, copy=True)


def _set_up_ours(model: FLAForCausalLM, settings: argparse.Namespace) -> None:
    try:
        model.set_dense_warmup(settings.dense_warmup_steps > 0)
        model.set_dense_warmup(False)
        if settings.context_parallel > 1:
            model.check_context_parallel()
    except ValueError as error:
        raise CommandError(f"--model {settings.model} does not suit the flags: {error}") from None
    model.set_backend(settings.backend)
    model.config.return_logits = False


def _set_up_other(model: Any, settings: argparse.Namespace) -> None:
    kind = type(model).__name__
    for name, default in ONLY_FOR_OURS.items():
        if getattr(settings, name) != default:
            raise CommandError(f"{flag_of(name)} applies to this package's models, and --model is a {kind}")
    if (limit := position_limit(model)) < settings.sequence_length:
        raise CommandError(f"--sequence-length is {settings.sequence_length:,}; the model's limit is {limit:,}")
    if type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CommandError(f"--model {settings.model} would be saved as a {kind}, which the Auto classes cannot open")
    vars(model.config).pop("auto_map", None)  # it names files that are neither used nor saved
    if getattr(model.config, "rescale_every", 0):  # RWKV would divide its weights in place for each held-out pass
        model.base_model.config = copy(model.config)
        model.base_model.config.rescale_every = 0
    if not runs_on_our_ops(model):
        report(f"patch does not know {kind}, so it runs on transformers' code, with one document in each sequence")
    try:
        if runs_on_our_ops(model):
            _patch(model)
        sees_answers = looks_ahead(model)
    except Exception as error:  # the first pass shows what is wrong with a config, in whatever way
        raise CommandError(f"cannot train --model {settings.model}: {error}") from error
    if sees_answers:
        raise CommandError(f"--model {settings.model} looks ahead, so it would see the token that it has to predict")


def _patch(model: Any) -> None:
    try:
        patch(model, return_logits=False)
    except ValueError:  # some losses need all logits
        patch(model)
