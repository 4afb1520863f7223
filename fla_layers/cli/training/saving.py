"""What goes into a checkpoint."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.token_file import TokenFile
from fla_layers.cli.output_folder import LOG_NAME, PLOT_NAME
from fla_layers.cli.training.callbacks import NonFiniteError, Progress
from fla_layers.cli.training.checkpoints import OPTIMIZER_NAME, TRAINER_STATE_NAME, Checkpoint, Checkpoints, write_json
from fla_layers.cli.training.plan import Plan
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.settings import remembered, sequences_per_step
from fla_layers.cli.training.sharding import gather, optimizer_tensors


@dataclass(frozen=True)
class Saver:
    checkpoints: Checkpoints
    plan: Plan
    in_effect: dict[str, str]  # what `auto` came to mean
    ranks: Ranks
    tokenizer: PreTrainedTokenizerBase
    tokens: TokenFile
    progress: Progress
    trained_length: int  # the longest sequence of this run and of those that its model comes from

    def save(self, trainer: Any) -> None:
        """All processes must call this."""
        weights = gather(trainer.model.named_parameters(), self.ranks)
        optimizer = gather(optimizer_tensors(trainer.model, trainer.optimizer), self.ranks)
        self.ranks.on_first(partial(self._write, trainer, weights, optimizer))

    def _write(self, trainer: Any, weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> None:
        settings, step, history = self.plan.settings, trainer.state.global_step, trainer.state.log_history
        # The step's loss was computed before its update, and so does not vouch for these.
        for name, tensor in (weights | optimizer).items():
            if not tensor.isfinite().all():
                raise NonFiniteError(f"{name} is not finite after step {step}")
        with self.checkpoints.adding(step, settings.keep_checkpoints) as folder, _without_transformers_bars():
            try:
                trainer.model.save_pretrained(folder, state_dict=weights)
                save_file(optimizer, folder / OPTIMIZER_NAME)
            except SafetensorError as error:  # how it reports a full disk
                raise CommandError(f"cannot save step {step} in {self.checkpoints.folder}: {error}") from error
            for file in folder.glob("*.safetensors"):  # which come readable by their owner alone
                shutil.copymode(folder / "config.json", file)
            model_files = set(folder.iterdir())
            self.tokenizer.save_pretrained(folder)
            self._write_log(folder, history, sorted(file.name for file in set(folder.iterdir()) - model_files))
            # Only these fields, so that any version of the Trainer reads them.
            state = {"global_step": step, "train_batch_size": settings.batch_size, "log_history": history}
            write_json(folder / TRAINER_STATE_NAME, state)
            sequences = sequences_per_step(settings, self.ranks)
            tokens, plan = self.tokens.description(), self.plan
            all_splits = plan.resumed is not None and plan.resumed.all_splits
            Checkpoint(
                folder, step, remembered(settings), sequences, tokens, plan.replaces, all_splits, plan.sources
            ).write()

    def _write_log(self, folder: Path, history: list[dict[str, Any]], tokenizer_files: list[str]) -> None:
        log = {
            "held_out_loss": history[-1].get("eval_loss"),
            "tokens_per_second": self.progress.tokens_per_second,
            "settings": vars(self.plan.settings) | self.in_effect | {"processes": self.ranks.count},
            "trained_length": self.trained_length,
            "tokenizer_files": tokenizer_files,
            "history": history,
        }
        write_json(folder / LOG_NAME, log)
        save_loss_plot(history, folder / PLOT_NAME)


@contextmanager
def _without_transformers_bars() -> Iterator[None]:
    """Each save would leave a finished bar in the log."""
    were_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            logging.enable_progress_bar()


def loss_figure(history: Sequence[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(7, 4))  # not through pyplot, which would look for a display
    axes = figure.subplots()
    for key, label, style in [("loss", "training", ".-"), ("eval_loss", "held out", "o--")]:
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), style, label=f"{label}, ending at {points[-1][1]:.3f}")
    axes.set(xlabel="step", ylabel="loss in nats per token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.12, top=0.96)
    return figure


def save_loss_plot(history: Sequence[dict[str, Any]], file: Path) -> None:
    loss_figure(history).savefig(file, dpi=130)
