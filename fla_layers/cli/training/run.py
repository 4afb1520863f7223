"""One training run: load the model, tokenize the data, train, and write checkpoints."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PrinterCallback, TrainerState
from transformers.utils import GENERATION_CONFIG_NAME, logging

from fla_layers.cli.adapters import save_adapter, weight_checksums
from fla_layers.cli.console import CommandError, Stopped, report
from fla_layers.cli.data.token_file import TokenFile
from fla_layers.cli.data.tokenized import write_tokens
from fla_layers.cli.data.tokenizing import start_token
from fla_layers.cli.data.windows import (
    MAX_HELD_OUT_TOKENS,
    OrderedSamples,
    Packer,
    ShuffledSamples,
    Windows,
    training_and_held_out,
)
from fla_layers.cli.flags import is_bare_config
from fla_layers.cli.loading import (
    load_trained_length,
    record_trained_length,
    resolve_backend,
)
from fla_layers.cli.output_folder import ADAPTER_CONFIG_NAME, CONFIG_NAME, LOG_NAME, PLOT_NAME, check_only_ours
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import (
    OPTIMIZER_NAME,
    TRAINER_STATE_NAME,
    Checkpoint,
    Checkpoints,
    token_path,
    write_json,
)
from fla_layers.cli.training.compiling import compile_blocks, compiler_set_up
from fla_layers.cli.training.parallel import RepeatedBatches, Slicer, changing_tensors, gather, optimizer_tensors, shard
from fla_layers.cli.training.plan import Plan, data_flags
from fla_layers.cli.training.ranks import Ranks, StopRequest
from fla_layers.cli.training.replay import PassReplay, obstacle_to_replay
from fla_layers.cli.training.settings import remembered, sequences_per_pass, sequences_per_step
from fla_layers.cli.training.starting_model import keeps_documents_apart, starting_model
from fla_layers.cli.training.trainer import NonFiniteError, PackedTrainer, Progress, Schedule, trainer_arguments
from fla_layers.integrations.attributes import replaced


class Run:
    def __init__(self, plan: Plan, ranks: Ranks, checkpoints: Checkpoints) -> None:
        self.plan, self.ranks, self.checkpoints = plan, ranks, checkpoints
        self.arguments = trainer_arguments(plan.settings, ranks)
        self.precision = "bfloat16" if self.arguments.bf16 else "float32"
        self.backend = resolve_backend(plan.settings.backend, self.arguments.device)
        self.model, self.tokenizer = starting_model(plan.settings, plan.resumed, self.precision)
        self.replays = self._may_replay()
        ranks.on_first(self._check_may_save)
        self.tokens = {flag: ranks.on_first(partial(self._token_file, flag)) for flag in data_flags(plan.settings)}
        if not (tokens := self.tokens["data"]).is_on_disk():
            raise CommandError(f"this machine does not see {tokens.path}; all must share the --output-dir")
        self.trained_length = max(plan.settings.sequence_length, ranks.on_first(self._length_trained_before))
        record_trained_length(self.model, self.trained_length)

    def train(self, stop: StopRequest) -> None:
        """Ends with a checkpoint of the last step."""
        settings, resumed, ranks = self.plan.settings, self.plan.resumed, self.ranks
        model, device = self.model, self.arguments.device
        training, held_out = training_and_held_out([*self.tokens.values()], settings.sequence_length)
        samples = ShuffledSamples(training, sequences_per_step(settings, ranks), settings.max_steps, settings.seed)
        held_out_samples = OrderedSamples(held_out, sequences_per_pass(settings, ranks))
        width = training.length if settings.compile else 1  # so that the graphs keep their shapes
        packer = Packer(start_token(self.tokenizer), self.tokenizer.eos_token_id, width)
        slices = settings.context_parallel
        report(
            f"{_count(training)} to train on, in sequences of {training.length:,},"
            f" for {samples.steps / samples.steps_per_epoch:,.2f} epochs; {held_out.scored:,} held out"
        )
        report(
            f"{model.num_parameters():,} parameters"
            + (f" ({model.num_parameters(only_trainable=True):,} in the adapter)" if settings.lora else "")
            + f", on {device} in {self.precision}, {self.backend} backend"
            + (", as CUDA graphs" if self.replays else "")
            + (f", {'FSDP2' if settings.fsdp else 'DDP'} over {ranks.count} processes" if ranks.launched else "")
            + (f", each batch in {slices} slices" if slices > 1 else "")
        )
        if settings.compile:
            compile_blocks(model)
        if settings.fsdp:
            shard(model, device, ranks)

        progress = Progress(samples.tokens_per_step)
        accumulates = settings.gradient_accumulation > 1
        replay = PassReplay(model, device, training.length, accumulates) if self.replays else None
        # Sums of gradients need float32, and with checkpointing the weights' copies would raise the peak of memory.
        is_plain = not (accumulates or settings.gradient_checkpointing or settings.lora)
        trainer = PackedTrainer(
            model,
            self.arguments,
            data_collator=Slicer(packer, slices) if slices > 1 else packer,
            train_dataset=RepeatedBatches(samples, settings.batch_size, slices),
            eval_dataset=RepeatedBatches(held_out_samples, settings.batch_size, slices),
            callbacks=[Schedule(model, settings, samples.steps_per_epoch, stop)],
            save=partial(self._save, progress),
            muon=settings.optimizer == "muon",
            replay=replay,
            master_weights=self.replays and self.arguments.bf16 and is_plain,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.callback_handler.callbacks.insert(0, progress)  # so that the reporters get the speed too
        stop.listen()
        try:
            with compiler_set_up():
                trainer.train(None if resumed is None else str(resumed.folder))
        except NonFiniteError as error:
            raise CommandError(f"{error}; {self._after_divergence()}") from None
        finally:
            progress.close()
            if replay is not None:
                replay.close()
        if trainer.state.global_step < settings.max_steps:
            raise Stopped(stop.agreed, f"stopped and saved at step {trainer.state.global_step}; go on with --resume")

    def _may_replay(self) -> bool:
        settings = self.plan.settings
        if settings.cuda_graph is False:
            return False
        obstacle = obstacle_to_replay(self.model, settings, self.arguments.device, self.backend, self.ranks.launched)
        if obstacle and settings.cuda_graph:
            raise CommandError(f"--cuda-graph is set, but {obstacle}; pass --no-cuda-graph")
        return not obstacle

    def _check_may_save(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self.tokenizer.save_pretrained(scratch)  # which files that makes depends on the kind of tokenizer
            check_only_ours(self.plan.settings.output_dir, self.plan.replaces, list(Path(scratch).iterdir()))

    def _length_trained_before(self) -> int:
        """The longest sequence of the runs that the model comes from."""
        source = self.plan.settings.model if self.plan.resumed is None else str(self.plan.resumed.folder)
        return 0 if source in PRESETS or is_bare_config(source) else load_trained_length(source) or 0

    def _token_file(self, flag: str) -> TokenFile:
        settings, corpus = self.plan.settings, self.plan.corpora.get(flag)
        earlier = None if self.plan.resumed is None else self.plan.resumed.token_file(flag)
        if corpus is None:
            return cast(TokenFile, earlier)
        needed = settings.max_steps * sequences_per_step(settings, self.ranks) * settings.sequence_length
        limit = (needed if flag == "data" else 0) + MAX_HELD_OUT_TOKENS + 1 if earlier is None else earlier.count
        tokens = write_tokens(
            self.checkpoints.new_tokens,
            corpus,
            self.tokenizer,
            vocab_size=self.model.config.get_text_config().vocab_size,
            length=settings.sequence_length,
            packs=keeps_documents_apart(self.model, settings.sequence_length),
            limit=limit if corpus.streams_from_hub else None,
        )
        if earlier is not None and tokens.sha256 != earlier.sha256:
            raise CommandError(
                f"cannot resume: {'the data' if flag == 'data' else '--eval-data'} is not what the run began with"
                f" ({tokens.count - 1:,} tokens now, {earlier.count - 1:,} then); to train on other data, start a new"
                " run with --model"
            )
        return replace(tokens, path=tokens.path.replace(token_path(self.checkpoints.folder, tokens.sha256)))

    def _save(self, progress: Progress, trainer: Any) -> None:
        """All processes must call this."""
        changing = changing_tensors(trainer.model, bool(self.plan.settings.lora))
        weights = gather(((name, trainer.masters.get(x, x)) for name, x in changing), self.ranks)
        optimizer = gather(optimizer_tensors(trainer.model, trainer.optimizer), self.ranks)
        self.ranks.on_first(lambda: self._write(trainer.state, progress, weights, optimizer))

    def _write(
        self, state: TrainerState, progress: Progress, weights: dict[str, Tensor], optimizer: dict[str, Tensor]
    ) -> None:
        plan, settings, step, history = self.plan, self.plan.settings, state.global_step, state.log_history
        # The step's loss was computed before its update, and so says nothing about these.
        buffers = dict(self.model.named_buffers())  # which may be masks of -inf
        for name, tensor in (weights | optimizer).items():
            if name not in buffers and not tensor.isfinite().all():
                raise NonFiniteError(f"{name} is not finite after step {step}")
        with self.checkpoints.adding(step, settings.keep_checkpoints) as folder, _without_transformers_bars():
            try:
                self._write_model(weights, folder)
                save_file(optimizer, folder / OPTIMIZER_NAME)
            except SafetensorError as error:  # how it reports a full disk
                raise CommandError(f"cannot save step {step} in {self.checkpoints.folder}: {error}") from error
            for file in folder.glob("*.safetensors"):  # which come readable by their owner alone
                shutil.copymode(folder / (ADAPTER_CONFIG_NAME if settings.lora else CONFIG_NAME), file)
            model_files = set(folder.iterdir())
            self.tokenizer.save_pretrained(folder)
            in_effect = {"precision": self.precision, "backend": self.backend, "device": str(self.arguments.device)}
            log = {
                "held_out_loss": history[-1].get("eval_loss"),
                "tokens_per_second": progress.tokens_per_second,
                "settings": vars(settings) | in_effect | {"processes": self.ranks.count},
                "model_type": self.model.config.model_type,
                "trained_length": self.trained_length,
                "tokenizer_files": sorted(file.name for file in set(folder.iterdir()) - model_files),
                "history": history,
            }
            if settings.lora:
                log["base_checksums"] = weight_checksums(plan.sources.get("model", {}))
            write_json(folder / LOG_NAME, log)
            loss_figure(history).savefig(folder / PLOT_NAME, dpi=130)
            # Only these fields, so that any version of the Trainer reads them.
            fields = {"global_step": step, "train_batch_size": settings.batch_size, "log_history": history}
            write_json(folder / TRAINER_STATE_NAME, fields)
            sequences = sequences_per_step(settings, self.ranks)
            tokens = {flag: _without_path(file) for flag, file in self.tokens.items()}
            all_splits = plan.resumed is not None and plan.resumed.all_splits
            Checkpoint(
                folder, step, remembered(settings), sequences, tokens["data"], plan.replaces, all_splits, plan.sources,
                eval_tokens=tokens.get("eval_data"),
            ).write()  # fmt: skip

    def _write_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        generation_config = self.model.generation_config
        if self.plan.settings.lora:
            save_adapter(self.model, weights, folder)
        else:
            # Many published ones load but would not be saved, such as those with a temperature and no do_sample.
            with replaced(self.model, "generation_config", GenerationConfig()):
                self.model.save_pretrained(folder, state_dict=weights)
        generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)

    def _after_divergence(self) -> str:
        if saved := self.checkpoints.complete():
            return f"the last good checkpoint is {saved[-1]}; try --resume with a lower --learning-rate"
        return "nothing was saved; try a lower --learning-rate, or check the weights of --model"


def _count(windows: Windows) -> str:
    return f"{windows.tokens:,} tokens" + (f" ({windows.scored:,} scored)" if windows.scored < windows.tokens else "")


def _without_path(tokens: TokenFile) -> dict[str, Any]:
    return {name: value for name, value in asdict(tokens).items() if name != "path"}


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
