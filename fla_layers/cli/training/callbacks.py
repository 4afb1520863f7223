"""What watches the Trainer while it runs."""

import argparse
import math
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fla_layers.cli.console import CommandError, progress_bar, report
from fla_layers.cli.training.signals import StopRequest
from fla_layers.models import FLAForCausalLM


class NonFiniteError(CommandError):
    """Training has diverged."""


class Cadence(TrainerCallback):
    """When to log, evaluate, save and stop. Left to the Trainer, a resumed run would ignore new intervals."""

    def __init__(self, settings: argparse.Namespace, steps_per_epoch: int, stop: StopRequest) -> None:
        self._settings = settings
        self._steps_per_epoch = steps_per_epoch
        self._stop = stop

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step, settings = state.global_step, self._settings
        state.epoch = step / self._steps_per_epoch  # to the Trainer, the whole run is one epoch
        is_last = step == settings.max_steps
        control.should_training_stop = self._stop.poll() or is_last
        control.should_evaluate = is_last or step % (settings.eval_steps or settings.max_steps) == 0
        control.should_save = control.should_training_stop or step % settings.save_steps == 0
        # Logging checks the loss, so it precedes every save.
        control.should_log = control.should_save or step == 1 or step % settings.logging_steps == 0


class DenseWarmup(TrainerCallback):
    """Makes the first `steps` steps dense. Held-out passes are sparse, like the model that is saved."""

    def __init__(self, model: FLAForCausalLM, steps: int) -> None:
        self._model, self._steps = model, steps

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step < self._steps:
            self._model.set_dense_warmup(True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step <= self._steps:
            self._model.set_dense_warmup(False)


class StopOnNonFiniteLoss(TrainerCallback):
    """A logged loss is a mean over the steps since the last one, so no step escapes this check."""

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        for key, name in [("loss", "training loss"), ("eval_loss", "held-out loss")]:
            if key in event["logs"] and not math.isfinite(value := event["logs"][key]):
                raise NonFiniteError(f"the {name} is {value} at step {state.global_step}")


class Progress(TrainerCallback):
    """Progress bars and a line for each logged loss. Held-out passes and saves do not count against speed."""

    def __init__(self, tokens_per_step: int) -> None:
        self.tokens_per_second = math.nan
        self._tokens_per_step = tokens_per_step
        self._training_bar: tqdm | None = None
        self._held_out_bar: tqdm | None = None
        self._started = self._paused = self._seconds_when_logged = 0.0
        self._first_step = self._step_when_logged = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A line written during the delay would draw a bar that tqdm then never erases.
        self._training_bar = progress_bar("Training", state.max_steps, "step", delay=0, done=state.global_step)
        self._first_step = self._step_when_logged = state.global_step
        self._started = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training_bar is not None:
            self._training_bar.update()
        self._paused = time.perf_counter()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any
    ) -> None:
        if self._held_out_bar is None:
            self._held_out_bar = progress_bar("Held-out loss", len(event["eval_dataloader"]), "batch")
        self._held_out_bar.update()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        if self._held_out_bar is not None:
            self._held_out_bar.close()
            self._held_out_bar = None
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
        for bar in (self._held_out_bar, self._training_bar):
            if bar is not None:
                bar.close()

    def _discount_pause(self) -> None:
        now = time.perf_counter()
        self._started += now - self._paused
        self._paused = now
