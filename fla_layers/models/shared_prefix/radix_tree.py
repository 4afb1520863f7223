"""Token sequences with what a model has computed for them, within a number of bytes."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fla_layers.layers import LayerCache
from fla_layers.layers.caches.base import storage_bytes


class Snapshot(NamedTuple):
    """One row of each cache that cannot be cut at any token, such as a recurrent state."""

    caches: list[LayerCache]
    logits: Tensor | None = None  # of the next token, where a prompt ended: the last one cannot be read again
    ends_answer: bool = False

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches) + storage_bytes([] if self.logits is None else [self.logits])


class Node:
    """A run of tokens. It does not point to its parent, so a dropped tree is freed at once."""

    def __init__(self, tokens: np.ndarray, end: int, keys: list[Tensor]) -> None:
        self.tokens, self.end = tokens, end  # `end` counts the tokens from the root
        self.keys = keys  # [tokens, heads, size]: the keys, then the values, of each attention layer in turn
        self.children: dict[int, Node] = {}  # by first token
        self.snapshot: Snapshot | None = None  # after the last token

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)

    @property
    def nbytes(self) -> int:
        """Without the snapshot."""
        return self.tokens.nbytes + sum(x.nbytes for x in self.keys)


class RadixTree:
    def __init__(self) -> None:
        self._root = Node(np.empty(0, np.int64), 0, [])
        # The least recently used first: (node, whether its snapshot is meant) -> the children of its parent. A node
        # comes after its snapshot and its descendants, so the first entry can always go.
        self._entries: OrderedDict[tuple[Node, bool], dict[int, Node]] = OrderedDict()
        self.nbytes = 0
        # For each mixer in turn, once a call has shown them: whether it has a `LevelCache`, and the window of that.
        self.layers: list[tuple[bool, int | None]] = []

    @property
    def needs_snapshots(self) -> bool:
        return not (self.layers and all(has_levels for has_levels, _ in self.layers))

    def match(self, tokens: np.ndarray) -> tuple[list[Node], int]:
        """The nodes that `tokens` run into, and how many of them are held."""
        path, node, length = [], self._root, 0
        while length == node.end < len(tokens) and (child := node.children.get(tokens[length])) is not None:
            path.append(node := child)
            length += _common_length(node.tokens, tokens[length:])
        return path, length

    def insert(
        self,
        tokens: np.ndarray,
        cuts: Sequence[int],
        read_keys: Callable[[int, int], list[Tensor]],
        snapshots: Mapping[int, Callable[[Snapshot | None], Snapshot]],
        spare: Collection[int],
        max_bytes: int,
    ) -> None:
        """Adds what is missing of `tokens`, and marks them as used. A failure leaves a start of them.

        Args:
            cuts: Rising lengths at which a node must end. They include those of `snapshots`, and the whole length.
            read_keys: Copies the keys from one position up to another.
            snapshots: By length. Each gets the snapshot that is there already, and returns the one to keep.
            spare: The lengths whose snapshots are to go before the rest of this text.
        """
        path, size, resumable = [self._root], 0, 0
        try:
            while (parent := path[-1]).end < len(tokens) and size <= max_bytes:
                stop = cuts[bisect_right(cuts, parent.end)]
                path.append(node := self._child(parent, tokens[parent.end : stop], read_keys))
                size += node.nbytes
                if node.end in snapshots:
                    self._set_snapshot(node, snapshot := snapshots[node.end](node.snapshot))
                    resumable = node.end if size + snapshot.nbytes <= max_bytes else resumable
                    size += 0 if node.end in spare else snapshot.nbytes
        finally:
            entries = [
                ((node, is_snapshot), parent.children)
                for parent, node in zip(path[-2::-1], path[:0:-1], strict=True)
                for is_snapshot in (True, False)
                if not is_snapshot or (node.snapshot is not None and node.end in snapshots)
            ]
            # Of a text that does not fit, the start is of use only with a snapshot.
            early = {(node, True) for node in path if node.end in spare and node.end != resumable}
            for entry, siblings in sorted(entries, key=lambda pair: pair[0] not in early):
                self._entries[entry] = siblings
                self._entries.move_to_end(entry)
            self.shrink(max_bytes)

    def shrink(self, max_bytes: int) -> None:
        while self.nbytes > max_bytes:
            (node, is_snapshot), siblings = self._entries.popitem(last=False)
            if is_snapshot:
                self._set_snapshot(node, None)
            else:
                del siblings[node.tokens[0]]
                self.nbytes -= node.nbytes

    def _child(self, parent: Node, tokens: np.ndarray, read_keys: Callable[[int, int], list[Tensor]]) -> Node:
        """One that holds a start of `tokens`. All memory is allocated before anything changes."""
        old, start = parent.children.get(tokens[0]), parent.end
        if old is None:
            new = Node(tokens.copy(), start + len(tokens), read_keys(start, start + len(tokens)))
            self.nbytes += new.nbytes
        elif (length := _common_length(old.tokens, tokens)) == len(old.tokens):
            return old
        else:
            # Copies, so that dropping the later part frees its memory.
            new = Node(tokens[:length].copy(), start + length, [x[:length].clone() for x in old.keys])
            old.tokens, old.keys = old.tokens[length:].copy(), [x[length:].clone() for x in old.keys]
            new.children[int(old.tokens[0])] = old
            self._entries[old, False] = new.children
        parent.children[int(tokens[0])] = new
        return new

    def _set_snapshot(self, node: Node, snapshot: Snapshot | None) -> None:
        self.nbytes += (snapshot.nbytes if snapshot else 0) - (node.snapshot.nbytes if node.snapshot else 0)
        node.snapshot = snapshot


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
