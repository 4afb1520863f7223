"""What watches the Trainer while it runs."""

import math
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fla_layers.cli.console import CommandError, progress_bar, report


class StopOnNonFiniteLoss(TrainerCallback):
    """A logged loss is a mean over the steps since the last one, so no step escapes this check."""

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        for key, name in [("loss", "training loss"), ("eval_loss", "held-out loss")]:
            if key in event["logs"] and not math.isfinite(value := event["logs"][key]):
                raise CommandError(
                    f"the {name} is {value} at step {state.global_step}, so nothing was saved;"
                    " try a lower --learning-rate"
                )


class Progress(TrainerCallback):
    """Progress bars and a line for each logged loss. Time spent on held-out data does not count against speed."""

    def __init__(self) -> None:
        self.held_out_loss = math.nan
        self.tokens_per_second = math.nan
        self._training_bar: tqdm | None = None
        self._held_out_bar: tqdm | None = None
        self._started = 0.0
        self._seconds_when_logged = 0.0
        self._tokens_when_logged = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A line written during the delay would draw a bar that tqdm then never erases.
        self._training_bar = progress_bar("Training", state.max_steps, "step", delay=0)
        self._started = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._training_bar is not None:
            self._training_bar.update()
        if state.global_step == state.max_steps:
            control.should_log = control.should_evaluate = True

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
        self.held_out_loss = event["metrics"]["eval_loss"]
        self._started += event["metrics"]["eval_runtime"]
        report(f"step {state.global_step}/{state.max_steps}  held-out loss {self.held_out_loss:.4f}")

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        if "loss" not in event["logs"]:
            return
        seconds, tokens = time.perf_counter() - self._started, state.num_input_tokens_seen
        recent_speed = (tokens - self._tokens_when_logged) / (seconds - self._seconds_when_logged)
        self._seconds_when_logged, self._tokens_when_logged = seconds, tokens
        self.tokens_per_second = tokens / seconds
        state.log_history[-1]["tokens_per_second"] = recent_speed
        loss = event["logs"]["loss"]
        report(f"step {state.global_step}/{state.max_steps}  loss {loss:.4f}  {recent_speed:,.0f} tokens/s")

    def close(self) -> None:
        for bar in (self._held_out_bar, self._training_bar):
            if bar is not None:
                bar.close()
