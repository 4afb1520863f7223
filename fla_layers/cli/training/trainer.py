"""transformers' Trainer, with an exact held-out loss and checkpoints that any number of processes can resume."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer_utils import EvalLoopOutput

from fla_layers.cli.console import CommandError
from fla_layers.cli.loading import best_device, resolve_precision
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.sharding import restore_optimizer


class OneGpuArguments(TrainingArguments):
    """Given several GPUs, one process would use DataParallel and multiply the batch size unasked."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def trainer_arguments(settings: argparse.Namespace, ranks: Ranks) -> TrainingArguments:
    device = best_device() if torch.cuda.is_available() or not ranks.launched else torch.device("cpu")
    return OneGpuArguments(
        output_dir=str(settings.output_dir),
        use_cpu=device.type == "cpu",
        bf16=resolve_precision(settings.precision, device) == "bfloat16",
        use_cache=True,  # ends up in the saved config; in training, the model starts no cache anyway
        seed=settings.seed,
        max_steps=settings.max_steps,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.gradient_accumulation,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataloader_pin_memory=device.type == "cuda",
        ddp_find_unused_parameters=False,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=settings.max_steps // 20,
        weight_decay=0.1,
        adam_beta2=0.95,
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it would replace a non-finite loss by the recent average
        save_strategy="no",
        report_to=_installed_reporters(settings.report_to),
        disable_tqdm=True,
    )


def _installed_reporters(names: list[str]) -> list[str]:
    installed = get_available_reporting_integrations()
    for name in names:
        if name not in (*installed, "none"):
            raise CommandError(
                f"--report-to {name} is none of the Trainer's reporters that are installed"
                f" ({', '.join(installed) or 'there are none'}); check its name, or install its package"
            )
    return [name for name in dict.fromkeys(names) if name != "none"]


class PackedTrainer(Trainer):
    """On resuming, expects a model that has the checkpoint's weights already."""

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *arguments: Any, save: Callable[[Trainer], None], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._save_run = save
        if any(isinstance(weight, DTensor) for weight in self.model.parameters()):
            # accelerate shards only on GPUs. Prepared like this, our sharded model gets autocast and no DDP on top.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)

    @torch.no_grad()
    def evaluation_loop(self, dataloader: Any, *_: Any, **__: Any) -> EvalLoopOutput:
        """The Trainer's own is a mean of batch means, which is wrong for batches of unequal numbers of tokens."""
        self.model.eval()
        self.callback_handler.eval_dataloader = dataloader
        windows = dataloader.dataset.samples.windows
        loss = torch.zeros((), device=self.args.device)
        for batch in dataloader:
            loss += self.model(**batch, num_items_in_batch=windows.tokens, use_cache=False).loss
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        metrics = {"eval_loss": self.accelerator.reduce(loss, "sum").item()}
        return EvalLoopOutput(predictions=np.empty(0), label_ids=None, metrics=metrics, num_samples=len(windows))

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._save_run(self)

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights were loaded before they were sharded."""

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        restore_optimizer(self.model, self.optimizer, Path(checkpoint))
        # The rate is a function of the step and the settings, which may have changed.
        self.lr_scheduler.last_epoch = self.state.global_step - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self.lr_scheduler.step()
