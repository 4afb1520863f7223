"""Runs a suite's cases and keeps their results."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.case import Case
from benchmarks.tuning import PeerTuning

PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "fla-core",
    "flashinfer-python",
    "liger-kernel",
    "causal-conv1d",
    "mamba-ssm",
)


@dataclass
class Runner:
    with_peer: bool = True
    tuning: PeerTuning | None = None
    data: Sequence[str] = ()  # the text of the parity suite
    save: Callable[[], None] = lambda: None
    run: dict[str, Any] = field(default_factory=lambda: {"results": []})
    winners: Path | None = None  # for a suite whose peers tune in processes of their own

    @contextmanager
    def case(self, case: Case) -> Iterator[dict[str, Any]]:
        """Yields the case's result, to be filled. A fault goes into it, and the run carries on with the next case."""
        print(f"Timing {case.label}", file=sys.stderr, flush=True)
        result = {"case": case.name, "work": case.work, **case.settings, "failed": "did not finish"}
        self.run["results"].append(result)
        self.save()
        torch.manual_seed(0)
        with self.amending(result), self.tuned(case):
            yield result
            result.setdefault("tuning", dict(self.tuning.sources) if self.tuning else {})
            del result["failed"]

    @contextmanager
    def amending(self, result: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            result["failed"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        self.save()

    @contextmanager
    def tuned(self, case: Case) -> Iterator[None]:
        with self.tuning.case(case.tuned_as or case.name, case.tuned_like) if self.tuning else nullcontext():
            yield


class Suite(NamedTuple):
    cases: Sequence[Case]
    measure: Callable[[Runner, Any], None]  # takes the chosen cases
    warm: Callable[[Any, str], None] | None = None  # compiles the kernels of a case's side, "ours" or "peer"
    peer_module: str | None = None
    device: str = "cuda"


def describe_machine(device: str) -> dict[str, Any]:
    versions = {}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return {"device": name, "versions": versions}
