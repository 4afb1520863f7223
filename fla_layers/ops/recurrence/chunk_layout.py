"""The PyTorch paths' side of `Sequences`: tensors rearranged into whole chunks, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla_layers.runtime.gpu import ceil_div
from fla_layers.runtime.sequences import Sequences, first_chunks, owners


class ChunkLayout:
    """Maps [batch, time, heads, dim] to [chunks, heads, chunk_size, dim], with zeros after each sequence's end."""

    def __init__(self, sequences: Sequences, chunk_size: int) -> None:
        self.sequences, self.chunk_size = sequences, chunk_size
        self.chunks = sequences.chunk_count(chunk_size)
        self.chunks_per_row = ceil_div(sequences.length, chunk_size) if sequences.boundaries is None else self.chunks
        self.owners: Tensor | None = None  # of packed input: the sequence of each chunk
        self.places: Tensor | None = None  # and where in the chunks each token goes
        if sequences.boundaries is not None:
            boundaries = sequences.boundaries
            sequence = owners(boundaries, sequences.length)
            position = torch.arange(sequences.length, device=boundaries.device) - boundaries[sequence]
            first = first_chunks(boundaries, chunk_size)
            self.owners = owners(first, self.chunks)
            # Values on a GPU are unchecked, and must not index outside a tensor.
            self.places = (first[sequence] * chunk_size + position).clamp(0, self.chunks * chunk_size - 1)

    def split(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.places is not None:
            x = x.new_zeros(1, self.chunks * self.chunk_size, *x.shape[2:]).index_copy_(1, self.places, x)
        elif padding := -x.shape[1] % self.chunk_size:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        return _dense(x.reshape(self.chunks, self.chunk_size, *x.shape[2:]).transpose(1, 2), dtype)

    def join(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = _dense(x.transpose(1, 2), dtype)
        x = x.view(self.sequences.rows, self.chunks_per_row * self.chunk_size, *x.shape[2:])
        if self.places is not None:
            return x.index_select(1, self.places)
        return x[:, : self.sequences.length].contiguous().detach()  # autograd forbids changing an op's view in place


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
