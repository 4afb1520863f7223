"""Makes a peer's Triton autotuner affordable: candidates compile in parallel, and winners are recorded and replayed."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock


class PeerTuning:
    """Gives each kernel its recorded winner; else the fastest of its winners in related cases; else of all candidates.

    It acts only where the autotuner misses its own cache, so timed calls run none of this.
    """

    def __init__(self, device: str, file: Path | None = None, record: bool = True) -> None:
        self._device = device
        self._winners: dict[str, Any] = {"device": device, "cases": {}}
        if file and file.exists():
            self._winners = json.loads(file.read_text())
        self._lenders = copy.deepcopy(self._winners["cases"])  # so that a new file gets each case's own winners
        self._file = file if record and self._winners["device"] == device else None
        self._tuners: set[Any] = set()
        self._name: str | None = None
        # For the present case: which of "replayed", "borrowed" and "afresh" happened, and on which card's winners.
        self.sources: dict[str, str] = {}

    @contextmanager
    def case(self, name: str, related: Sequence[str] = ()) -> Iterator[None]:
        from triton.runtime import Autotuner

        if name != self._name:
            # An autotuner's key omits some sizes, so a peer would otherwise run one shape on another's tiles.
            self.forget()
            self._name, self.sources = name, {}
        prune, bench = Autotuner.prune_configs, Autotuner._bench

        def only_the_winner(tuner: Any, options: dict[str, Any]) -> list[Any]:
            self._tuners.add(tuner)
            tuner.cache_results = False
            trial = partial(_fastest, tuner, options, bench)
            return [self._choose(name, related, _describe(tuner, options), prune(tuner, options), trial)]

        with mock.patch.multiple(Autotuner, prune_configs=only_the_winner, _bench=lambda *_, **__: [0.0]):
            yield

    def forget(self) -> None:
        """Makes the autotuners choose again."""
        for tuner in self._tuners:
            tuner.cache.clear()

    def _choose(self, name: str, related: Sequence[str], kernel: str, candidates: list[Any], trial: Any) -> Any:
        cases = self._winners["cases"]
        own = {cases.get(name, {}).get(kernel)}
        near = {
            winner
            for case in related
            for other, winner in self._lenders.get(case, {}).items()
            if other.split()[0] == kernel.split()[0]
        }
        for source, winners in [("replayed", own), ("borrowed", near)]:
            if shortlist := [config for config in candidates if _spelled(config) in winners]:
                self.sources[source] = self._winners["device"]
                return trial(shortlist)
        self.sources["afresh"] = self._device
        winner = trial(candidates)
        if self._file:
            cases.setdefault(name, {})[kernel] = _spelled(winner)
            self._file.write_text(json.dumps(self._winners, indent=1) + "\n")
        return winner


def _describe(tuner: Any, options: dict[str, Any]) -> str:
    """The kernel's name, then all that its autotuner tells calls apart by."""
    named = tuner.nargs | options
    dtypes = [str(x.dtype).removeprefix("torch.") for x in named.values() if hasattr(x, "dtype")]
    return f"{tuner.base_fn.__name__} {[named.get(key) for key in tuner.keys]} {' '.join(dtypes)}"


def _spelled(config: Any) -> str:
    """Triton's own text for it differs between releases."""
    return ", ".join(f"{name}: {value}" for name, value in config.all_kwargs().items())


def _fastest(tuner: Any, options: dict[str, Any], bench: Any, candidates: list[Any]) -> Any:
    import triton.testing

    if len(candidates) == 1:
        return candidates[0]
    arguments = tuner.nargs.values()
    # A candidate that does not build fails again in its trial, where the autotuner rules it out.
    with ThreadPoolExecutor(os.cpu_count()) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        for config in candidates:
            tuner.fn.run(*arguments, **options | config.all_kwargs() | {"warmup": True})
    with mock.patch.object(triton.testing, "do_bench", partial(triton.testing.do_bench, warmup=5, rep=20)):
        winner = min(candidates, key=lambda config: bench(tuner, *arguments, config=config, **options))
    tuner.pre_hook(tuner.nargs | options, reset_only=True)
    return winner
