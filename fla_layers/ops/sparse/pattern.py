"""Which keys each query sees: the one description from which all sparse ops work."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.ops.attention import MAX_LENGTH
from fla_layers.runtime.sequences import Sequences, owners, to_device

FAR = MAX_LENGTH
FEW_SCORES = 2**16  # to compute so many in vain costs less than another pass


class Band(NamedTuple):
    """The query at position p sees the keys from `p - behind` to just before `(p + ahead) // rate`.

    At the ends of a sequence the band slides inwards to keep `least` keys. With a dilation, positions that leave the
    same remainder form a sequence of their own. The defaults are causal attention.
    """

    behind: int = FAR
    ahead: int = 1
    rate: int = 1
    least: int = 0
    dilation: int = 1

    @classmethod
    def neighborhood(cls, kernel_size: int, dilation: int = 1, mode: str = "causal") -> "Band":
        size = min(kernel_size, FAR)
        if mode == "causal":
            return cls(behind=size - 1, dilation=dilation)
        if mode == "shift":
            return cls(behind=size // 2, ahead=size - size // 2, least=size, dilation=dilation)
        half = min(kernel_size // 2, FAR)
        return cls(behind=half, ahead=half + 1, dilation=dilation)


EVERYTHING = Band(ahead=FAR)


class SparsePattern(NamedTuple):
    """Query sequence n sees key sequence n. Either side is the rows of a batch, or one row cut by boundaries."""

    band: Band = Band()
    query_boundaries: Tensor | None = None
    key_boundaries: Tensor | None = None
    used_keys: Tensor | None = None  # [sequences]: how many of the stored keys count; None for all
    leads: Tensor | None = None  # [sequences]: the position of the first query; None for 0
    blocks: Tensor | None = None  # [B, T, kv_heads, top_k]: narrows a band that begins at 0; negative for none
    block_size: int = 1
    most_keys: int = FAR  # what the host knows: no sequence uses more

    @property
    def lists(self) -> Tensor:
        """`blocks` as [queries, kv_heads, top_k]."""
        if self.blocks is None:
            raise ValueError("the pattern is a plain band, expected one with blocks")
        return self.blocks.flatten(0, 1)

    @property
    def slots(self) -> int:
        """How many keys a query's list has room for."""
        return 0 if self.blocks is None else self.blocks.shape[3] * self.block_size


class Part(NamedTuple):
    """Keys, and which queries see them."""

    k: Tensor  # [B, keys, kv_heads, K]
    v: Tensor | None  # None where the keys are their own values, or there are no values
    pattern: SparsePattern

    @property
    def values(self) -> Tensor:
        return self.k if self.v is None else self.v

    @property
    def keys_and_values(self) -> list[Tensor]:
        return [self.k] if self.v is None else [self.k, self.v]

    @property
    def tensors(self) -> list[Tensor]:
        """If any is empty, there is nothing to see."""
        return [x for x in (self.k[:, : self.pattern.most_keys], self.v, self.pattern.blocks) if x is not None]

    @property
    def key_sequences(self) -> Sequences:
        return Sequences(self.k.shape[0], self.k.shape[1], self.pattern.key_boundaries)

    @property
    def width(self) -> int:
        """Of a query's scores: a column for each slot of its list, or else for each key that it might see."""
        return min(self.k.shape[1], self.pattern.most_keys) if self.pattern.blocks is None else self.pattern.slots

    def listing(self, blocks: Tensor, block_size: int = 1) -> "Part":
        return self._replace(pattern=self.pattern._replace(blocks=blocks, block_size=block_size))

    def placed(self, q: Tensor) -> "Part":
        """Contiguous, and with all tables on the device. Boundaries that lie on the CPU are read there."""
        band, of_queries, of_keys, *tables, block_size, most_keys = self.pattern
        queries, keys = Sequences.of(q, of_queries), Sequences.of(self.k, of_keys)
        if of_keys is not None and of_keys.is_cpu:
            most_keys = min(max(int(of_keys.clamp(0, keys.length).diff().max()), 1), most_keys)
        used_keys, leads, blocks = (x if x is None else to_device(x, q.device) for x in tables)
        pattern = SparsePattern(
            band, queries.boundaries, keys.boundaries, used_keys, leads, blocks, block_size, most_keys
        )
        return Part(self.k.contiguous(), None if self.v is None else self.v.contiguous(), pattern)


class Spans(NamedTuple):
    """For each query of the flattened batch: it sees key `origin + dilation * j` for j from `begin` up to `end`."""

    sequence: Tensor
    token: Tensor  # its number among the queries of that sequence
    origin: Tensor
    begin: Tensor
    end: Tensor

    @classmethod
    def of(cls, q: Tensor, part: Part) -> "Spans":
        """Whatever the tables hold, those keys exist."""
        pattern, room = part.pattern, part.k.shape[1]
        behind, ahead, rate, least, dilation = pattern.band
        boundaries = query_boundaries(q, pattern)
        sequence = owners(boundaries, q.shape[0] * q.shape[1])
        token = (torch.arange(len(sequence), device=q.device) - boundaries[sequence]).clamp(0, q.shape[1])
        position = token if pattern.leads is None else token + pattern.leads[sequence].clamp(0, FAR)
        if pattern.key_boundaries is None:
            origin, keys = sequence * room, torch.full_like(sequence, room)
        else:
            rooms = pattern.key_boundaries.long().clamp(0, room)
            origin, keys = rooms[sequence], rooms.diff()[sequence]
        if pattern.used_keys is not None:
            keys = keys.minimum(pattern.used_keys[sequence])
        if dilation > 1:
            position, phase = position // dilation, position % dilation
            origin, keys = origin + phase, (keys - phase + dilation - 1) // dilation
        end = ((position + ahead) // rate).clamp_min(least).minimum(keys).clamp_min(0)
        return cls(sequence, token, origin, (position - behind).minimum(keys - least).clamp_min(0), end)


def query_boundaries(q: Tensor, pattern: SparsePattern) -> Tensor:
    if pattern.query_boundaries is None:
        return torch.arange(q.shape[0] + 1, device=q.device) * q.shape[1]
    return pattern.query_boundaries


def listed_keys(blocks: Tensor, block_size: int, end: Tensor) -> tuple[Tensor, Tensor]:
    """The key in each slot of [..., top_k] lists, and whether it comes before `end` [..., 1]."""
    keys = blocks.long().clamp(-1, FAR)
    if block_size > 1:
        keys = (keys[..., None] * block_size + torch.arange(block_size, device=keys.device)).flatten(-2)
    return keys, (keys >= 0) & (keys < end)


class Piece(NamedTuple):
    """Consecutive queries of the flattened batch. Scores are made a piece at a time, which keeps memory linear."""

    start: int
    stop: int
    whole: bool
    most_keys: int = FAR  # none of these queries sees more

    def of(self, x: Tensor) -> Tensor:
        """A view of contiguous [B, T, ...]."""
        return x if self.whole else x.flatten(0, 1)[None, self.start : self.stop]

    def narrow(self, part: Part, q: Tensor) -> Part:
        if self.whole:
            return part
        pattern, shifted = part.pattern, query_boundaries(q, part.pattern) - self.start
        passed = (-shifted[:-1]).clamp_min(0)
        pattern = pattern._replace(
            query_boundaries=shifted.clamp(0, self.stop - self.start),
            leads=passed if pattern.leads is None else pattern.leads + passed,
            blocks=None if pattern.blocks is None else self.of(pattern.blocks),
            most_keys=min(pattern.most_keys, self.most_keys),
        )
        return part._replace(pattern=pattern)


def piece_elements(device: torch.device) -> int:
    return 2**22 if device.type == "cpu" else 2**27


def pieces(q: Tensor, elements_per_query: int) -> Iterator[Piece]:
    count, size = q.shape[0] * q.shape[1], max(piece_elements(q.device) // max(elements_per_query, 1), 1)
    for start in range(0, count, size):
        yield Piece(start, min(start + size, count), count <= size)


def narrow_pieces(q: Tensor, part: Part, elements_per_query: int) -> Iterator[Piece]:
    """Pieces in which a long sequence does not widen the scores of many short ones, where the host can see that."""
    is_packed = part.pattern.key_boundaries is not None and part.pattern.blocks is None
    if not is_packed or not q.is_cpu or q.shape[0] * q.shape[1] * part.width <= FEW_SCORES:
        yield from pieces(q, elements_per_query)
        return
    ends = Spans.of(q, part).end

    def halved(start: int, stop: int) -> Iterator[Piece]:
        widest, middle = int(ends[start:stop].max()), (start + stop) // 2
        if (stop - start) * widest <= 4 * int(ends[start:stop].sum()) + FEW_SCORES:
            yield Piece(start, stop, False, max(widest, 1))
        else:
            yield from halved(start, middle)
            yield from halved(middle, stop)

    for piece in pieces(q, elements_per_query):
        yield from halved(piece.start, piece.stop)
