"""One training run: load the model, tokenize the data, and train from checkpoint to checkpoint."""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedTokenizerBase, PrinterCallback, set_seed

from fla_layers.cli.console import CommandError, Stopped, report
from fla_layers.cli.data.token_file import TokenFile, write_token_file
from fla_layers.cli.data.tokenizing import start_token, tokenize
from fla_layers.cli.data.windows import MAX_HELD_OUT_TOKENS, OrderedSamples, Packer, ShuffledSamples, split_into_windows
from fla_layers.cli.loading import (
    build_preset,
    has_vocabulary_of,
    load_saved,
    load_trained_length,
    record_training_tokens,
    resolve_backend,
)
from fla_layers.cli.output_folder import check_only_ours
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.round_trip import RoundTrip
from fla_layers.cli.training.callbacks import Cadence, DenseWarmup, NonFiniteError, Progress, StopOnNonFiniteLoss
from fla_layers.cli.training.checkpoints import Checkpoints, token_path
from fla_layers.cli.training.plan import Plan
from fla_layers.cli.training.ranks import Ranks
from fla_layers.cli.training.saving import Saver
from fla_layers.cli.training.settings import sequences_per_pass, sequences_per_step
from fla_layers.cli.training.sharding import shard
from fla_layers.cli.training.signals import StopRequest
from fla_layers.cli.training.slicing import RepeatedBatches, Slicer
from fla_layers.cli.training.trainer import PackedTrainer, trainer_arguments
from fla_layers.models import FLAForCausalLM
from fla_layers.models.compat import enable_checkpointing

ROUND_TRIP_INTERVAL = 64  # decoding every piece would more than double the time to tokenize


@dataclass(frozen=True)
class Run:
    plan: Plan
    ranks: Ranks
    checkpoints: Checkpoints

    def train(self, stop: StopRequest) -> None:
        """Ends with a checkpoint of the last step."""
        settings, resumed, ranks = self.plan.settings, self.plan.resumed, self.ranks
        arguments = trainer_arguments(settings, ranks)
        precision = "bfloat16" if arguments.bf16 else "float32"
        backend = resolve_backend(settings.backend, arguments.device)
        model, tokenizer = self._load_model()
        ranks.on_first(partial(self._check_may_save, tokenizer))

        tokens = ranks.on_first(partial(self._token_file, tokenizer, model.config.vocab_size))
        if not tokens.is_on_disk():
            raise CommandError(f"this machine does not see {tokens.path}; all must share the --output-dir")
        training, held_out = split_into_windows(tokens, settings.sequence_length)
        samples = ShuffledSamples(training, sequences_per_step(settings, ranks), settings.max_steps, settings.seed)
        held_out_samples = OrderedSamples(held_out, sequences_per_pass(settings, ranks))
        packer, slices = Packer(start_token(tokenizer), tokenizer.eos_token_id), settings.context_parallel
        report(
            f"{training.tokens:,} tokens to train on, in sequences of {training.length:,},"
            f" for {samples.steps / samples.steps_per_epoch:,.2f} epochs; {held_out.tokens:,} held out"
        )
        report(
            f"{model.num_parameters():,} parameters, on {arguments.device} in {precision}, {backend} backend"
            + (f", {'FSDP2' if settings.fsdp else 'DDP'} over {ranks.count} processes" if ranks.launched else "")
            + (f", each batch in {slices} slices" if slices > 1 else "")
        )
        if settings.fsdp:
            shard(model, arguments.device, ranks)

        progress = Progress(samples.tokens_per_step)
        in_effect = {"precision": precision, "backend": backend, "device": str(arguments.device)}
        trained_length = max(settings.sequence_length, ranks.on_first(self._length_trained_before))
        trainer = PackedTrainer(
            model,
            arguments,
            data_collator=Slicer(packer, slices) if slices > 1 else packer,
            train_dataset=RepeatedBatches(samples, settings.batch_size, slices),
            eval_dataset=RepeatedBatches(held_out_samples, settings.batch_size, slices),
            callbacks=[
                Cadence(settings, samples.steps_per_epoch, stop),
                DenseWarmup(model, settings.dense_warmup_steps),
                StopOnNonFiniteLoss(),
            ],
            save=Saver(self.checkpoints, self.plan, in_effect, ranks, tokenizer, tokens, progress, trained_length).save,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.callback_handler.callbacks.insert(0, progress)  # so that the reporters get the speed too
        stop.listen()
        try:
            trainer.train(None if resumed is None else str(resumed.folder))
        except NonFiniteError as error:
            raise CommandError(f"{error}; {self._after_divergence()}") from None
        finally:
            progress.close()
        if trainer.state.global_step < settings.max_steps:
            raise Stopped(stop.agreed, f"stopped and saved at step {trainer.state.global_step}; go on with --resume")

    def _load_model(self) -> tuple[FLAForCausalLM, PreTrainedTokenizerBase]:
        settings, resumed = self.plan.settings, self.plan.resumed
        set_seed(settings.seed)
        if resumed is not None:
            model, tokenizer = load_saved(str(resumed.folder), dtype=torch.float32)
        elif settings.model in PRESETS:
            model, tokenizer = build_preset(PRESETS[settings.model], settings.tokenizer)
        else:
            model, tokenizer = load_saved(settings.model, settings.tokenizer, dtype=torch.float32)
        if not isinstance(model, FLAForCausalLM):
            raise CommandError(f"{settings.model} holds a {type(model).__name__}, expected an FLAForCausalLM")
        if tokenizer.eos_token_id is None:
            raise CommandError("the tokenizer has no end-of-text token to end a document with")
        _check_mixers_allow(settings, model)
        _copy_out_of_files(model)
        is_swapped = resumed is None and settings.tokenizer is not None and settings.model not in PRESETS
        record_training_tokens(model, tokenizer, is_swapped and not has_vocabulary_of(settings.model, tokenizer))
        model.set_backend(settings.backend)
        model.config.return_logits = False
        if settings.gradient_checkpointing:
            enable_checkpointing(model)
        return model, tokenizer

    def _check_may_save(self, tokenizer: PreTrainedTokenizerBase) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)  # which files that makes depends on the kind of tokenizer
            check_only_ours(self.plan.settings.output_dir, self.plan.replaces, list(Path(scratch).iterdir()))

    def _length_trained_before(self) -> int:
        source = self.plan.settings.model if self.plan.resumed is None else str(self.plan.resumed.folder)
        return 0 if source in PRESETS else load_trained_length(source) or 0

    def _token_file(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> TokenFile:
        settings, corpus = self.plan.settings, self.plan.corpus
        earlier = None if self.plan.resumed is None else self.plan.resumed.token_file
        if corpus is None:
            return cast(TokenFile, earlier)
        needed = settings.max_steps * sequences_per_step(settings, self.ranks) * settings.sequence_length
        limit = needed + MAX_HELD_OUT_TOKENS + 1 if earlier is None else earlier.count
        round_trip = RoundTrip(tokenizer)
        ids = tokenize(round_trip.measuring(corpus.pieces("Tokenizing"), ROUND_TRIP_INTERVAL), tokenizer)
        tokens = write_token_file(
            self.checkpoints.new_tokens, ids, vocab_size, limit if corpus.streams_from_hub else None
        )
        if earlier is None:
            round_trip.check_suits("the data")
        elif tokens.sha256 != earlier.sha256:
            raise CommandError(
                f"cannot resume: the data is not what the run began with ({tokens.count - 1:,} tokens now,"
                f" {earlier.count - 1:,} then); to train on other data, start a new run with --model"
            )
        return tokens.moved_to(token_path(self.checkpoints.folder, tokens.sha256))

    def _after_divergence(self) -> str:
        if saved := self.checkpoints.complete():
            return f"the last good checkpoint is {saved[-1]}; try --resume with a lower --learning-rate"
        return "nothing was saved; try a lower --learning-rate, or check the weights of --model"


def _copy_out_of_files(model: FLAForCausalLM) -> None:
    """Loaded weights map their file, which the run may delete. Its space would stay taken, and on NFS its folder."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


def _check_mixers_allow(settings: argparse.Namespace, model: FLAForCausalLM) -> None:
    try:
        model.set_dense_warmup(settings.dense_warmup_steps > 0)
        model.set_dense_warmup(False)
        if settings.context_parallel > 1:
            model.check_context_parallel()
    except ValueError as error:
        raise CommandError(f"--model {settings.model} does not suit the flags: {error}") from None
