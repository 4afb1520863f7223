"""What the chunked recurrences share."""

CHUNK_SIZE = 64
