"""Runs `fla-layers train` twice, the second time with fla's `chunk_gated_delta_rule`, and prints the held-out losses.

Every flag that is not listed here goes to both runs, so that they share the model, the seed and the batches.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.cases.delta_peer import Op, fla_op
from benchmarks.measure import DEVICE
from benchmarks.runner import describe_machine
from benchmarks.tuning import PeerTuning
from fla_layers.cli.main import main as fla_layers
from fla_layers.cli.output_folder import LOG_NAME
from fla_layers.ops.delta.plan import gated_delta_rule
from fla_layers.ops.recurrence.records import Inputs


@contextmanager
def in_place_of_ours(op: Op) -> Iterator[None]:
    """Replaces what `chunk_gated_delta_rule` calls, so that it does not matter how a layer came by that function."""
    was_called = False

    def chunked(arguments: tuple, keep_state: bool) -> tuple[Tensor, Any]:
        nonlocal was_called
        was_called, x = True, gated_delta_rule.cast(Inputs(*arguments))
        return op(
            q=x.q, k=x.k, v=x.v, g=x.g[..., 0], beta=x.beta, scale=x.scale, initial_state=x.initial_state,
            output_final_state=keep_state, use_qk_l2norm_in_kernel=x.normalize,
            cu_seqlens=None if x.cu_seqlens is None else x.cu_seqlens.to(x.q.device).long(),
        )  # fmt: skip

    with mock.patch.object(gated_delta_rule, "chunked", chunked):
        yield
    if not was_called:
        raise SystemExit("The model never called chunk_gated_delta_rule, expected a --model with gated_delta mixers")


def train(folder: Path, flags: Sequence[str]) -> float:
    if status := fla_layers(["train", *flags, "--output-dir", str(folder)]):
        raise SystemExit(status)
    log = json.loads((folder / LOG_NAME).read_bytes())
    print(f"{folder.name}: held-out loss {log['held_out_loss']:.4f}, {log['tokens_per_second']:,.0f} tokens/s")
    return log["held_out_loss"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.delta_parity", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--output-dir", required=True, type=Path, metavar="DIR", help="the models are saved in DIR/ours and DIR/fla")
    add("--winners", type=Path, metavar="FILE", help="fla takes the tiles of the `gdn` case there, and tunes nothing")
    options, flags = parser.parse_known_args(argv)
    peer = fla_op("gated_delta")  # if fla is missing, before any training
    ours = train(options.output_dir / "ours", flags)
    tuning = PeerTuning(describe_machine(DEVICE)["device"], options.winners, record=False)
    with tuning.case("delta parity", ["gdn"]) if options.winners else nullcontext(), in_place_of_ours(peer):
        theirs = train(options.output_dir / "fla", flags)
    print(f"Ours differs from fla's by {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
