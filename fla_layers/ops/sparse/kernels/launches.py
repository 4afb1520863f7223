"""What the launches of the kernels over queries and keys share: their arguments and their grids."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_layers.ops.attention.tiles import choose_channels
from fla_layers.ops.sparse.pattern import Part, Spans
from fla_layers.ops.sparse.tiles import MIN_OWNED_BLOCK, Choice, Tiles, choose_splits, choose_tiles
from fla_layers.runtime.backend import matmul_precision
from fla_layers.runtime.gpu import ceil_div, gpu_info, next_power_of_2
from fla_layers.runtime.launch import Launch
from fla_layers.runtime.op import define_op
from fla_layers.runtime.sequences import Sequences, first_chunks

LENGTHS = ["sequences", "queries", "keys"]  # the arguments that stay out of the compile key
_Arguments = ParamSpec("_Arguments")
_Results = TypeVar("_Results")


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    H: int  # KV heads
    G: int  # query heads of each
    K: int  # key size
    V: int  # value size
    BLOCK: int  # keys in a listed block; 0 without lists
    BT: int  # a tile's tokens,
    BG: int  # the heads of each,
    BM: int  # and the rows that they make
    BN: int  # a tile's keys
    BD: int  # and channels
    HEAD_TILES: int  # that cover G
    KEY_TILES: int  # that cover a block
    CROWDED: bool  # two warp groups share a result of 64 x 512, and have no registers for what leaves a loop
    PRECISION: str
    NVIDIA: bool

    def constants(self) -> Any:
        """As a kernel takes it. The interpreter's constants are plain numbers, but a tuple's would become tensors."""
        if triton.knobs.runtime.interpret:
            return SimpleNamespace(**self._asdict())
        return Shape(*map(tl.constexpr, self))


class Tables(NamedTuple):
    query_boundaries: Tensor | None
    key_boundaries: Tensor | None
    used_keys: Tensor | None
    leads: Tensor | None
    blocks: Tensor | None
    top_k: int


class Readers(NamedTuple):
    """The lists turned round: for each block and KV head, the queries that name it, in order."""

    starts: Tensor
    tokens: Tensor  # within their sequence
    shifts: Tensor  # from the block's keys to their columns in that query's scores


class Grid(NamedTuple):
    programs: int
    shape: Shape
    device: torch.device
    options: dict[str, Any]

    def bind(self, kernel: Any, splits: int = 1, **options: Any) -> Launch:
        """A call gives the kernel's own arguments, and then the `operands`."""
        return Launch(kernel, (self.programs, splits), self.device, S=self.shape.constants(), **self.options, **options)


def per_layout(bind: Callable[_Arguments, Callable[..., _Results]]) -> Callable[_Arguments, _Results]:
    """Makes a stage an op of its own. `bind` runs once for each layout, and its result for each call."""

    def plan(arguments: Any) -> Callable[[Any], _Results]:
        run = bind(*arguments)  # type: ignore[call-arg]
        return lambda arguments: run(*arguments)

    op = define_op(bind.__name__, plan=plan)
    return lambda *arguments: op(arguments)  # type: ignore[return-value]


def operands(q: Tensor, part: Part) -> tuple[Tensor, Tensor, Tables]:
    blocks = part.pattern.blocks
    return q, part.k, Tables(*part.pattern[1:6], 0 if blocks is None else blocks.shape[3])


def tiles_for(q: Tensor, part: Part) -> Tiles:
    return choose_tiles(choose_channels(q.shape[3], part.values.shape[3]), q.dtype, gpu_info(q.device))


def needs_atomics(part: Part) -> bool:
    return part.pattern.blocks is not None and part.pattern.block_size < MIN_OWNED_BLOCK


def over_queries(q: Tensor, part: Part, choice: Choice) -> Grid:
    """A program for each tile of rows."""
    shape, options = _arguments(q, part, choice, one_token=part.pattern.blocks is not None)
    dilation = options["band"].dilation
    chunks = Sequences(q.shape[0], q.shape[1], part.pattern.query_boundaries).chunk_count(shape.BT * dilation)
    return Grid(chunks * dilation * shape.HEAD_TILES * shape.H, shape, q.device, options)


def over_keys(kernel: Any, q: Tensor, part: Part) -> tuple[Launch, int]:
    """A program for each tile of keys. Also returns among how many the rows that read it are split."""
    shape, options = _arguments(q, part, tiles_for(q, part).key_gradients, one_token=False)
    dilation = options["band"].dilation
    size, tiles = (shape.BLOCK, shape.KEY_TILES) if shape.BLOCK else (shape.BN * dilation, dilation)
    programs = part.key_sequences.chunk_count(size) * tiles * shape.H
    readers = min(q.shape[1], part.pattern.band.behind + shape.BN)
    splits = choose_splits(programs, readers * shape.G // shape.BM, gpu_info(q.device))
    return Grid(programs, shape, q.device, options).bind(kernel, splits), splits


def _arguments(q: Tensor, part: Part, choice: Choice, one_token: bool) -> tuple[Shape, dict[str, Any]]:
    pattern, (_, keys, kv_heads, key_size), value_size = part.pattern, part.k.shape, part.values.shape[3]
    group = q.shape[2] // kv_heads
    tile = choice.pick(pattern.blocks is not None, group)
    heads = tile.rows if one_token else min(next_power_of_2(group), tile.rows)
    channels = choose_channels(key_size, value_size)
    shape = Shape(
        H=kv_heads, G=group, K=key_size, V=value_size, BLOCK=0 if pattern.blocks is None else pattern.block_size,
        BT=tile.rows // heads, BG=heads, BM=tile.rows, BN=tile.keys, BD=channels,
        HEAD_TILES=ceil_div(group, heads), KEY_TILES=ceil_div(pattern.block_size, tile.keys),
        CROWDED=channels == 512 and tile.warps == 8, PRECISION=matmul_precision(q), NVIDIA=gpu_info(q.device).nvidia,
    )  # fmt: skip
    # Any larger dilation leaves each token alone as well, and would only add idle programs.
    band = pattern.band._replace(dilation=min(pattern.band.dilation, max(q.shape[1], keys)))
    lengths = {"sequences": part.key_sequences.size, "queries": q.shape[1], "keys": keys}
    return shape, {"band": band, **lengths, "num_warps": tile.warps, "num_stages": tile.stages}


def readers_of(q: Tensor, part: Part) -> Readers | None:
    if part.pattern.blocks is None:
        return None
    blocks, size, spans = part.pattern.lists, part.pattern.block_size, Spans.of(q, part)
    heads, count = blocks.shape[1], part.key_sequences.chunk_count(size)
    if part.pattern.key_boundaries is None:
        first = spans.sequence * ceil_div(part.k.shape[1], size)
    else:
        first = first_chunks(part.pattern.key_boundaries, size)[spans.sequence]
    seen = (blocks >= 0) & (blocks < ((spans.end + size - 1) // size)[:, None, None])
    owner = (first[:, None, None] + blocks) * heads + torch.arange(heads, device=q.device)[:, None]
    owner, places = owner.where(seen, count * heads).flatten().sort(stable=True)
    starts = torch.searchsorted(owner, torch.arange(count * heads + 1, device=q.device))
    shifts = (torch.arange(blocks.shape[2], device=q.device) - blocks).flatten()[places] * size
    return Readers(starts, spans.token.int()[places // blocks.shape[1:].numel()], shifts.int())
