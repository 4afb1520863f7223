"""A seeded shuffle that stores nothing, so that its memory does not grow with the corpus."""

from hashlib import blake2b

ROUNDS = 6


def shuffled(index: int, count: int, seed: str) -> int:
    """The number at place `index` of a permutation of `range(count)`."""
    # A Feistel network permutes a range of an even number of bits. Repeating it leads back below `count`.
    half_bits = max(((count - 1).bit_length() + 1) // 2, 3)
    size = 2**half_bits
    while True:
        left, right = divmod(index, size)
        for turn in range(ROUNDS):
            noise = blake2b(f"{seed} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) % size
        if (index := left * size + right) < count:
            return index
