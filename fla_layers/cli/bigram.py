"""The baseline that a trained model has to beat: counts of which token follows which."""

import numpy as np

from fla_layers.cli.data.token_file import SEPARATOR
from fla_layers.cli.data.windows import Windows


def bigram_probabilities(tokens: np.ndarray, previous: np.ndarray, following: np.ndarray, size: int) -> np.ndarray:
    """P(following | previous) for ids below `size`, with Witten-Bell smoothing towards add-one unigram counts."""
    pairs = np.sort(tokens[:-1] * size + tokens[1:])
    asked = previous * size + following
    together = np.searchsorted(pairs, asked, "right") - np.searchsorted(pairs, asked, "left")
    unigram = (np.bincount(tokens, minlength=size) + 1) / (len(tokens) + size)
    # The more different tokens have followed this one, the likelier a new one is.
    followers = np.bincount(np.unique(pairs) // size, minlength=size).clip(min=1)[previous]
    followed = np.bincount(tokens[:-1], minlength=size)[previous]
    return (together + followers * unigram[following]) / (followed + followers)


def bigram_loss(training: Windows, held_out: Windows, vocab_size: int) -> float:
    """Mean loss in nats over the very tokens that a model's held-out loss covers. Holds both parts in memory."""
    counted, scored = (
        part.file.read(part.start, part.start + part.tokens + 1) - SEPARATOR for part in (training, held_out)
    )
    return -np.log(bigram_probabilities(counted, scored[:-1], scored[1:], vocab_size + 1)).mean().item()
