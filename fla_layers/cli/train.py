"""Train a model on text, chats or token ids, and save it with its tokenizer."""

import argparse
import json
import shutil
from contextlib import ExitStack
from os.path import expanduser

from fla_layers.cli import flags
from fla_layers.cli.console import report
from fla_layers.cli.data.corpus import add_data_flags
from fla_layers.cli.output_folder import LOG_NAME, check_only_ours, check_writable, saving_into, stamps
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.training.checkpoints import ONLY_FOR_RESUMING, Checkpoints
from fla_layers.cli.training.plan import Plan, make_plan
from fla_layers.cli.training.ranks import Ranks, StopRequest
from fla_layers.cli.training.settings import DEFAULTS

MEMORY_ADVICE = (
    "lower --batch-size and raise --gradient-accumulation, pass --gradient-checkpointing, or choose a smaller --model"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output-dir", required=True, type=flags.path, metavar="DIR", help="where to save the model")
    add("--resume", action="store_true", help="continue from that folder's newest checkpoint, if it has one")
    add("--overwrite", action="store_true", help="replace our model there, and without --resume its checkpoints too")
    add(
        "--model",
        type=expanduser,
        metavar="PRESET|CONFIG.json|FOLDER|HUB_ID",
        help=f"a config, a saved causal model, or one of {', '.join(PRESETS)} (default: tiny)",
    )
    add("--lora", type=flags.rank, metavar="RANK", help="train and save an adapter, and leave the model as it is")
    add("--tokenizer", type=expanduser, metavar="DIR_OR_HUB_ID", help="(default: bytes, or a saved model's own)")
    add_data_flags(parser, required=False)

    add = parser.add_argument_group("held-out data").add_argument
    add(
        "--eval-data",
        nargs="+",
        action="extend",
        type=flags.path_text,
        metavar="PATH_OR_HUB_ID",
        help="read like --data (default: the last 5%% of --data)",
    )
    add("--eval-split", metavar="NAME", help="which split, if that is on the Hub (default: validation)")

    add = parser.add_argument_group("settings whose defaults depend on --model").add_argument
    add("--max-steps", type=flags.count, metavar="N", help="optimizer steps")
    add("--batch-size", type=flags.count, metavar="N", help="sequences in one forward pass")
    add("--sequence-length", type=flags.sequence_length, metavar="N", help="tokens in one sequence")
    add("--learning-rate", type=flags.fraction, metavar="RATE", help="at the peak of the schedule")

    add = parser.add_argument_group("recipe").add_argument
    add("--optimizer", choices=["adamw", "muon"], help="muon leaves all but the matrices to AdamW (default: adamw)")
    add("--schedule", choices=["cosine", "wsd", "constant"], help="of the rate after warm-up (default: cosine)")
    add("--warmup-steps", type=flags.steps, metavar="N", help="(default: 5%% of --max-steps)")
    add("--decay-steps", type=flags.steps, metavar="N", help="at the end of wsd (default: 20%% of --max-steps)")
    add("--weight-decay", type=flags.weight_decay, metavar="RATE", help="(default: 0.1)")

    add = parser.add_argument_group("logs and checkpoints").add_argument
    add("--logging-steps", type=flags.count, metavar="N", help="log the loss every N steps (default: 50)")
    add("--eval-steps", type=flags.count, metavar="N", help="measure held-out loss every N steps as well as at the end")
    add("--save-steps", type=flags.count, metavar="N", help="write a checkpoint every N steps (default: 500)")
    add("--keep-checkpoints", type=flags.count, metavar="N", help="keep the newest N (default: 2)")
    add("--report-to", nargs="+", action="extend", metavar="NAME", help="tensorboard, wandb or other Trainer reporters")

    add = parser.add_argument_group("other settings").add_argument
    add("--seed", type=flags.seed, metavar="N", help="of the weights and the data order (default: 0)")
    add("--gradient-accumulation", type=flags.count, metavar="N", help="batches in one step (default: 1)")
    add("--gradient-checkpointing", action=argparse.BooleanOptionalAction, help="trade time for activation memory")
    add("--compile", action=argparse.BooleanOptionalAction, help="run each block through torch.compile")
    add(
        "--cuda-graph",
        action=argparse.BooleanOptionalAction,
        help="replay the forward and backward pass as a CUDA graph (default: where that is safe)",
    )
    add(
        "--dense-warmup-steps",
        type=flags.steps,
        metavar="N",
        help="indexers first learn from dense attention (default: 0)",
    )
    add("--fsdp", action=argparse.BooleanOptionalAction, help="under torchrun, shard with FSDP2 instead of using DDP")
    add("--context-parallel", type=flags.count, metavar="N", help="under torchrun, N processes share a batch's tokens")
    add("--share-gpus", action="store_true", help="allow more processes than GPUs, slowly, to try a setup out")
    flags.add_compute_flags(parser)
    # A flag that is left out may come from the checkpoint, so the defaults are filled in later.
    parser.set_defaults(**dict.fromkeys(DEFAULTS))


def run(options: argparse.Namespace) -> None:
    ranks, checkpoints = Ranks(), Checkpoints(options.output_dir)
    joined = ranks.joined(options.share_gpus, options.device)
    with ranks.others_muted(), joined, StopRequest(ranks) as stop, ExitStack() as cleanup:
        ranks.on_first(lambda: check_writable(options.output_dir))
        ranks.on_first(lambda: cleanup.enter_context(checkpoints.in_use()))
        plan = ranks.on_first(lambda: make_plan(options, checkpoints, ranks))
        if plan is None:
            ranks.on_first(checkpoints.delete_tokens)  # if it was killed just before it did so
            report("The run is complete; a higher --max-steps would extend it")
            return
        for corpus in plan.corpora.values():
            ranks.on_first(corpus.check)
        if plan.steps_remain:
            # Importing transformers takes seconds, which a typing mistake should not cost.
            from fla_layers.cli.training.run import Run

            Run(plan, ranks, checkpoints).train(stop)
        ranks.on_first(lambda: _publish(checkpoints, plan))


def _publish(checkpoints: Checkpoints, plan: Plan) -> None:
    """Copy the model of the last checkpoint to the output folder."""
    settings, last = plan.settings, checkpoints.complete()[-1]
    with saving_into(settings.output_dir, plan.replaces) as folder:
        ignore = shutil.ignore_patterns(*ONLY_FOR_RESUMING)
        shutil.copytree(last, folder, ignore=ignore, dirs_exist_ok=True)
        check_only_ours(settings.output_dir, [*plan.replaces, *stamps(last)], list(folder.iterdir()))
    checkpoints.delete_tokens()
    log = json.loads((settings.output_dir / LOG_NAME).read_bytes())
    report(
        f"Saved to {settings.output_dir}: held-out loss {log['held_out_loss']:.4f},"
        f" trained at {log['tokens_per_second']:,.0f} tokens/s"
    )
