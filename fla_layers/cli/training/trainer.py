"""transformers' Trainer and its callbacks, with an exact held-out loss and checkpoints for any number of processes."""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from tqdm import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer_utils import EvalLoopOutput

from fla_layers.cli.console import CommandError, progress_bar, report, with_progress
from fla_layers.cli.loading import resolve_device, resolve_precision
from fla_layers.cli.training.muon import BatchedMuon
from fla_layers.cli.training.objective import Objective
from fla_layers.cli.training.optimizers import (
    BesideAdamW,
    block_matrices,
    exempt_from_decay,
    matrices_for_masters,
    schedule_arguments,
)
from fla_layers.cli.training.parallel import restore_optimizer
from fla_layers.cli.training.ranks import Ranks, StopRequest
from fla_layers.cli.training.replay import PassReplay
from fla_layers.cli.training.starting_model import without_adapter
from fla_layers.models import FLAForCausalLM


class OneGpuArguments(TrainingArguments):
    """Given several GPUs, one process would use DataParallel and multiply the batch size unasked."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)

    @property
    def device(self) -> torch.device:
        """accelerate's, where the Trainer's own is always the first GPU."""
        default = super().device
        return default if self.distributed_state is None else self.distributed_state.device


def trainer_arguments(settings: argparse.Namespace, ranks: Ranks) -> TrainingArguments:
    device = resolve_device(settings.device)
    if ranks.launched and device.type != "cuda":
        device = torch.device("cpu")
    arguments = OneGpuArguments(
        output_dir=str(settings.output_dir),
        use_cpu=device.type == "cpu",
        bf16=resolve_precision(settings.precision, device) == "bfloat16",
        use_cache=True,  # ends up in the saved config; training passes False itself
        seed=settings.seed,
        max_steps=settings.max_steps,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.gradient_accumulation,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataloader_pin_memory=device.type == "cuda",
        # Otherwise each batch's copy waits for the step before, and the GPU then waits for the host.
        accelerator_config={"non_blocking": device.type == "cuda"},
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_beta2=0.95,
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it would replace a non-finite loss by the recent average
        save_strategy="no",
        report_to=_installed_reporters(settings.report_to),
        disable_tqdm=True,
        **schedule_arguments(settings),
    )
    if device.index is not None:
        arguments.distributed_state.device = resolve_device(settings.device)  # makes it the current one again
    return arguments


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

    def __init__(
        self, model: Any, arguments: Any, save: Callable[[Trainer], None], muon: bool = False,
        replay: PassReplay | None = None, master_weights: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        # Other models may hold weights that a batch leaves unused: experts, or a vision tower.
        arguments.ddp_find_unused_parameters = not isinstance(without_adapter(model), FLAForCausalLM)
        super().__init__(model, arguments, **options)
        self._save_run, self._uses_muon, self._objective = save, muon, Objective(model)
        self._replay, self._multiplied_weights = replay, model.num_parameters(exclude_embeddings=True)
        self._keeps_masters = master_weights
        self.masters: dict[torch.Tensor, torch.Tensor] = {}  # in float32, of the weights that are not
        self.model_accepts_loss_kwargs = True  # so that the Trainer counts a step's labels
        if any(isinstance(weight, DTensor) for weight in self.model.parameters()):
            # accelerate shards only on GPUs. Prepared like this, our sharded model gets autocast and no DDP on top.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        exempt = exempt_from_decay(model)
        return [name for name in super().get_decay_parameter_names(model) if name not in exempt]

    def create_optimizer(self, *arguments: Any) -> torch.optim.Optimizer:  # type: ignore[override]
        adamw = super().create_optimizer(*arguments)
        self.optimizer = adamw
        if self._uses_muon:
            self.optimizer = BesideAdamW(adamw, BatchedMuon, block_matrices(self.model))
        elif self._keeps_masters and (matrices := matrices_for_masters(self.model)):
            from fla_layers.cli.training.master_weights import MasterAdamW  # loads Triton

            self.optimizer = BesideAdamW(adamw, MasterAdamW, matrices, "betas", "eps")
            own = self.optimizer.parts[0]
            self.masters, self.accelerator.clip_grad_norm_ = own.masters, own.clip_gradients
        return self.optimizer

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        compute = partial(super().training_step, model)
        if self._replay is None:
            return compute(inputs, num_items_in_batch)
        return self._replay.run(compute, inputs, num_items_in_batch)

    def floating_point_ops(self, inputs: Any) -> int:
        """The Trainer's own counts the weights again for each batch."""
        return 6 * inputs["input_ids"].numel() * self._multiplied_weights

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # The processes' gradients are averaged, and the count is that of them all.
        return self._objective(model, inputs, num_items_in_batch) * self.accelerator.num_processes

    @torch.no_grad()
    def evaluation_loop(self, dataloader: Any, *_: Any, **__: Any) -> EvalLoopOutput:
        """The Trainer's own is a mean of batch means, which is wrong for batches of unequal numbers of tokens."""
        if self._replay is not None:
            self._replay.release()
        self.model.eval()
        windows = dataloader.dataset.samples.windows
        loss = torch.zeros((), device=self.args.device)
        with torch.compiler.set_stance("force_eager"):  # too few passes to pay for compiling them
            for batch in with_progress(dataloader, "Held-out loss", "batch"):
                loss += self._objective(self.model, batch, windows.scored)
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


class NonFiniteError(CommandError):
    """Training has diverged."""


class Schedule(TrainerCallback):
    """When to warm up, log, evaluate, save and stop. Left to the Trainer, a resumed run would ignore new intervals."""

    def __init__(self, model: Any, settings: argparse.Namespace, steps_per_epoch: int, stop: StopRequest) -> None:
        self._model = model
        self._settings = settings
        self._steps_per_epoch = steps_per_epoch
        self._stop = stop

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Dropout then depends on the step alone, so a checkpoint needs no random state.
        (seed,) = np.random.SeedSequence([args.seed, state.global_step, args.process_index]).generate_state(1)
        torch.manual_seed(seed)
        if state.global_step < self._settings.dense_warmup_steps:
            self._model.set_dense_warmup(True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, settings = state.global_step, self._settings
        if step <= settings.dense_warmup_steps:  # held-out passes are sparse, like the model that is saved
            self._model.set_dense_warmup(False)
        state.epoch = step / self._steps_per_epoch  # to the Trainer, the whole run is one epoch
        is_last = step == settings.max_steps
        control.should_training_stop = self._stop.poll() or is_last
        control.should_evaluate = is_last or step % (settings.eval_steps or settings.max_steps) == 0
        control.should_save = control.should_training_stop or step % settings.save_steps == 0
        # Logging checks the loss, so it precedes every save.
        control.should_log = control.should_save or step == 1 or step % settings.logging_steps == 0

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        # A logged loss is a mean over the steps since the last one, so no step escapes this check.
        for key, name in [("loss", "training loss"), ("eval_loss", "held-out loss")]:
            if key in event["logs"] and not math.isfinite(value := event["logs"][key]):
                raise NonFiniteError(f"the {name} is {value} at step {state.global_step}")


class Progress(TrainerCallback):
    """A progress bar, and a line for each logged loss. Held-out passes and saves do not count against speed."""

    def __init__(self, tokens_per_step: int) -> None:
        self.tokens_per_second = math.nan
        self._tokens_per_step = tokens_per_step
        self._bar: tqdm | None = None
        self._started = self._paused = self._seconds_when_logged = 0.0
        self._first_step = self._step_when_logged = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A line written during the delay would draw a bar that tqdm then never erases.
        self._bar = progress_bar("Training", state.max_steps, "step", delay=0, done=state.global_step)
        self._first_step = self._step_when_logged = state.global_step
        self._started = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()
        self._paused = time.perf_counter()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        report(f"step {state.global_step}/{state.max_steps}  held-out loss {event['metrics']['eval_loss']:.4f}")
        self._discount_pause()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._discount_pause()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        if "loss" not in event["logs"]:
            return
        self._paused = time.perf_counter()  # reading the loss has waited for the device
        seconds, step = self._paused - self._started, state.global_step
        recent_speed = (step - self._step_when_logged) * self._tokens_per_step / (seconds - self._seconds_when_logged)
        self._seconds_when_logged, self._step_when_logged = seconds, step
        self.tokens_per_second = (step - self._first_step) * self._tokens_per_step / seconds
        state.log_history[-1]["tokens_per_second"] = event["logs"]["tokens_per_second"] = recent_speed
        report(f"step {step}/{state.max_steps}  loss {event['logs']['loss']:.4f}  {recent_speed:,.0f} tokens/s")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _discount_pause(self) -> None:
        now = time.perf_counter()
        self._started += now - self._paused
        self._paused = now
