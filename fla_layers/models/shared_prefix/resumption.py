"""One call's use of a `PrefixCache`: where each row resumes, and what it adds in the end."""

from collections.abc import Callable, Collection
from functools import partial
from threading import Lock

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fla_layers.layers import LevelCache
from fla_layers.models.shared_prefix.errors import CannotSharePrefixes
from fla_layers.models.shared_prefix.pasts import caches_of, find_past
from fla_layers.models.shared_prefix.radix_tree import RadixTree, Snapshot
from fla_layers.models.shared_prefix.tree import MIN_SAVED_BY_STATE, Roots, find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.sequences import index_table

MAX_INTERVALS = 32  # each is one more call of every mixer, so on a longer prompt the interval doubles
# A chat template may end a prompt with tokens that it leaves out of later turns, as Qwen3.5's does with <think>.
TEMPLATE_TOKENS = 16

_table = partial(index_table, device=torch.device("cpu"))


class Resumption:
    """Its methods come in the order of a call of `generate`."""

    def __init__(self, tree: RadixTree, lock: Lock, interval: int) -> None:
        self._tree, self._lock, self._interval = tree, lock, interval
        self.rows: list[np.ndarray] = []  # the real tokens of each prompt
        self.starts: list[int] = []  # how many of them come from the cache
        self._resumed: list[Snapshot | None] = []
        self._fed: list[list[int]] = []  # in each step
        self._ends: dict[int, tuple[int, Snapshot]] = {}  # by row that has ended: its steps, and its snapshot then

    def walk(self, input_ids: Tensor, mask: Tensor) -> TreeWalk:
        """Through the tokens that the cache lacks. A row that has none gets the place -1."""
        self.rows = [ids[real] for ids, real in zip(input_ids.long().cpu().numpy(), mask.cpu().numpy(), strict=True)]
        with self._lock:
            pasts, matched = zip(*(find_past(self._tree, row) for row in self.rows), strict=True)
            self.starts, self._resumed = [past.length for past in pasts], [past.snapshot for past in pasts]
            roots = {past: number for number, past in enumerate(sorted(set(pasts), key=lambda past: past.order()))}
            caches, needs_snapshots = caches_of(self._tree, list(roots)), self._tree.needs_snapshots
            # A text that goes on from an answer as it stands has no such template.
            tails = [0 if past.snapshot and past.snapshot.ends_answer else TEMPLATE_TOKENS for past in roots]

        rests = [row[start:] for row, start in zip(self.rows, self.starts, strict=True)]
        numbers, read_again = [roots[past] for past in pasts], np.subtract(matched, self.starts).tolist()
        if not any(map(len, rests)):  # a model cannot run on nothing, so it gets a row with a token that nobody needs
            rests, numbers, read_again = [*rests, self.rows[0][-1:]], [*numbers, numbers[0]], [*read_again, 0]
        ids = pad_sequence(list(map(torch.from_numpy, rests)), True, padding_value=-1, padding_side="left")
        cuts = (self._cuts(_table(read_again), ids.shape[1]), _table(tails)) if needs_snapshots else ()
        tree = find_tree(ids, ids >= 0, Roots(_table(numbers), _table(past.length for past in roots), *cuts))
        tree = tree._replace(places=tree.places[: len(self.rows)], leaves=tree.leaves[: len(self.rows)])
        self._walk = TreeWalk(tree, input_ids.device, keep_caches=True, roots=caches)
        return self._walk

    def _cuts(self, read_again: Tensor, longest: int) -> Tensor:
        """After how many of their new tokens rows keep a state: at the intervals, and where they leave the tree."""
        interval = self._interval << (ceil_div(longest, MAX_INTERVALS * self._interval) - 1).bit_length()
        intervals = torch.arange(0, longest, interval, device="cpu").expand(len(read_again), -1)
        return torch.cat([intervals, (read_again * (read_again >= MIN_SAVED_BY_STATE))[:, None]], 1)

    def after_prompt(self, logits: Tensor) -> Tensor:
        """Takes the logits [B, V] at the rows' last places, and returns the right ones for all rows."""
        self._caches = list(self._walk.caches)  # beams replace theirs
        for cache in self._caches:
            if type(cache) is not LevelCache and "joined" not in vars(type(cache)):
                raise CannotSharePrefixes(f"got prefix_cache, but {type(cache).__name__} has no joined of its own")
        for index, (row, start, snapshot) in enumerate(zip(self.rows, self.starts, self._resumed, strict=True)):
            if start == len(row):
                logits[index] = snapshot.logits  # type: ignore[union-attr,assignment]
        self._logits = logits.clone()
        return logits

    def before_step(self, input_ids: Tensor, end_ids: Collection[int]) -> None:
        """Not for beams. A row that has ended goes on with padding, so its state is taken before its last token."""
        self._fed.append(tokens := input_ids.flatten().tolist())
        for row, token in enumerate(tokens):
            if token in end_ids and row not in self._ends:
                self._ends[row] = len(self._fed) - 1, self._snapshot_now(row)

    def _snapshot_now(self, row: int) -> Snapshot:
        caches = [cache.fork([row]) for cache in self._caches if type(cache) is not LevelCache]
        return Snapshot(caches, ends_answer=True)

    def save(self, tree: RadixTree, max_bytes: int) -> None:
        tree.layers = [(type(cache) is LevelCache, cache.window) for cache in self._caches]
        fed = np.array(self._fed, np.int64).reshape(-1, len(self.rows))
        attention = [cache for cache in self._caches if type(cache) is LevelCache]
        for row, prompt in enumerate(self.rows):
            steps = self._ends[row][0] if row in self._ends else len(fed)
            tokens, snapshots = np.concatenate([prompt, fed[:steps, row]]), {}
            if tree.needs_snapshots:
                snapshots = self._snapshots_in_prompt(row)
                if steps:
                    snapshots[len(tokens)] = partial(self._last_snapshot, row)
            # Nodes are dropped whole, and copied where they are split, so none is long.
            intervals = set(range(self.starts[row] + self._interval, len(tokens), self._interval))
            cuts, spare = sorted({*snapshots, *intervals, len(tokens)}), intervals - {len(prompt)}
            tree.insert(tokens, cuts, partial(_read_keys, attention, row), snapshots, spare, max_bytes)
        for cache in attention:
            cache.forgets = True
        if self._logits.is_cuda:  # the next call may come on another stream
            torch.cuda.current_stream(self._logits.device).synchronize()

    def _last_snapshot(self, row: int, old: Snapshot | None) -> Snapshot:
        return old or (self._ends[row][1] if row in self._ends else self._snapshot_now(row))

    def _snapshots_in_prompt(self, row: int) -> dict[int, Callable[[Snapshot | None], Snapshot]]:
        """Where the row resumed, and at the end of each of its levels."""
        tree, length = self._walk.tree, len(self.rows[row])

        def snapshot(level: int, sequence: int, logits: Tensor | None, old: Snapshot | None) -> Snapshot:
            old = old or Snapshot(self._walk.states_after(level, sequence))
            return old if logits is None or old.logits is not None else old._replace(logits=logits.clone())

        found: dict[int, Callable[[Snapshot | None], Snapshot]] = {}
        sequence, logits = int(tree.leaves[row]), self._logits[row]
        for level, (parents, boundaries, _) in reversed(list(enumerate(tree.levels))):
            if size := int(boundaries[sequence + 1] - boundaries[sequence]):
                found[length] = partial(snapshot, level, sequence, None if found else logits)
            sequence, length = int(parents[sequence]), length - size
        if (resumed := self._resumed[row]) is not None:
            found[length] = lambda old: old or resumed
        return found


def _read_keys(caches: list[LevelCache], row: int, start: int, stop: int) -> list[Tensor]:
    return [x for cache in caches for x in cache.read(row, start, stop)]
