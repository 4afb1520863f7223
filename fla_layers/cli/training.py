"""One training run on transformers' Trainer."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainingArguments, set_seed

from fla_layers.cli.callbacks import Progress, StopOnNonFiniteLoss
from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.windows import Windows, split_into_windows, tokenize
from fla_layers.cli.loading import build_preset, load_saved
from fla_layers.cli.output_folder import LOG_NAME, saving_into
from fla_layers.cli.presets import PRESETS
from fla_layers.models import FLAForCausalLM
from fla_layers.ops._common.backend import uses_triton


class OneGpuArguments(TrainingArguments):
    """Given several GPUs, the Trainer would use DataParallel and multiply the batch size unasked."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def train_and_save(documents: Sequence[str], options: argparse.Namespace) -> None:
    set_seed(options.seed)
    if options.model in PRESETS:
        model, tokenizer = build_preset(PRESETS[options.model])
    else:
        model, tokenizer = load_saved(options.model, dtype=torch.float32)
    if not isinstance(model, FLAForCausalLM):
        raise CommandError(f"{options.model} holds a {type(model).__name__}, expected an FLAForCausalLM")
    model.set_backend(options.backend)
    training, held_out = split_into_windows(tokenize(documents, tokenizer), options.sequence_length)
    report(
        f"{len(training.tokens):,} tokens to train on, in sequences of {training.length:,};"
        f" {len(held_out.tokens):,} held out"
    )

    log = _train(model, training, held_out, options)

    with saving_into(options.output_dir, options.overwrite) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / LOG_NAME).write_text(json.dumps(log, indent=2, default=str) + "\n", encoding="utf-8")
    report(
        f"Saved to {options.output_dir}: held-out loss {log['held_out_loss']:.4f},"
        f" trained at {log['tokens_per_second']:,.0f} tokens/s"
    )


def _train(model: PreTrainedModel, training: Windows, held_out: Windows, options: argparse.Namespace) -> dict[str, Any]:
    """Train `model` in place, and return the run's log."""
    progress = Progress()
    # The Trainer creates its output folder at once; ours stays untouched until there is a model to save.
    with tempfile.TemporaryDirectory() as scratch:
        arguments = _trainer_arguments(options, scratch)
        precision = "bfloat16" if arguments.bf16 else "float32"
        backend = _resolve_backend(options.backend, arguments.device)
        report(f"{model.num_parameters():,} parameters, on {arguments.device} in {precision}, {backend} backend")
        try:
            trainer = Trainer(
                model,
                arguments,
                train_dataset=training,
                eval_dataset=held_out,
                callbacks=[StopOnNonFiniteLoss(), progress],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        finally:
            progress.close()
    model.config.use_cache = True  # the Trainer turned it off, and generation needs it
    return {
        "held_out_loss": progress.held_out_loss,
        "tokens_per_second": progress.tokens_per_second,
        "settings": vars(options) | {"precision": precision, "backend": backend, "device": str(arguments.device)},
        "history": trainer.state.log_history,
    }


def _resolve_backend(backend: str, device: torch.device) -> str:
    try:
        return "triton" if uses_triton(backend, torch.empty(0, device=device)) else "torch"
    except ValueError as error:
        raise CommandError(str(error)) from None


def _trainer_arguments(options: argparse.Namespace, scratch: str) -> TrainingArguments:
    gpu_has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    if options.precision == "bfloat16" and torch.cuda.is_available() and not gpu_has_bfloat16:
        raise CommandError("this GPU has no bfloat16; pass --precision float32")
    return OneGpuArguments(
        output_dir=scratch,
        use_cpu=not torch.accelerator.is_available(),
        bf16=gpu_has_bfloat16 if options.precision == "auto" else options.precision == "bfloat16",
        seed=options.seed,
        max_steps=options.max_steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=options.gradient_accumulation,
        dataloader_pin_memory=torch.cuda.is_available(),
        learning_rate=options.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=options.max_steps // 20,
        weight_decay=0.1,
        adam_beta2=0.95,
        eval_strategy="steps",
        eval_steps=options.eval_steps or options.max_steps,
        logging_steps=options.logging_steps,
        logging_first_step=True,
        logging_nan_inf_filter=False,  # it would replace a non-finite loss by the recent average
        include_num_input_tokens_seen="all",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
