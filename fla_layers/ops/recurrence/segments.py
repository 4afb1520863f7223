"""Cuts long sequences into segments, which programs sweep side by side."""

from fla_layers.ops.recurrence import CHUNK_SIZE
from fla_layers.runtime.gpu import GpuInfo, ceil_div
from fla_layers.runtime.sequences import Sequences

MIN_SEGMENT = 16 * CHUNK_SIZE


def choose_segment_size(sequences: Sequences, programs_per_segment: int, gpu: GpuInfo) -> int | None:
    """How many tokens one program sweeps, or None for a whole sequence.

    Splitting costs a second pass, so it pays only where most of the card would idle. Packed input counts as one
    sequence, since the host does not know its longest. Cutting one in two gains nothing, so where documents average no
    more than two segments, those are twice as long.
    """
    segments = gpu.multiprocessors // (sequences.rows * programs_per_segment)
    if sequences.boundaries is not None and 2 * sequences.size >= segments:
        segments //= 2
    size = max(ceil_div(sequences.length, max(segments, 1) * CHUNK_SIZE) * CHUNK_SIZE, MIN_SEGMENT)
    return size if 2 * size < sequences.length else None
