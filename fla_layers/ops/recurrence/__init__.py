"""What the linear recurrences share: their inputs, checks and ops, and the parts of their kernels."""

CHUNK_SIZE = 64
