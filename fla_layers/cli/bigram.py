"""The baseline that a trained model has to beat: counts of which token follows which."""

import torch

from fla_layers.cli.data.windows import Windows


def bigram_probabilities(tokens: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """P(next | previous) as [previous, next], with Witten-Bell smoothing towards add-one unigram counts."""
    tokens = tokens.long()
    pairs = torch.bincount(tokens[:-1] * vocab_size + tokens[1:], minlength=vocab_size**2)
    pairs = pairs.view(vocab_size, vocab_size).double()
    unigram = (torch.bincount(tokens, minlength=vocab_size).double() + 1) / (len(tokens) + vocab_size)
    # The more different tokens have followed this one, the likelier a new one is.
    followers = (pairs > 0).sum(dim=1, keepdim=True).clamp(min=1)
    return (pairs + followers * unigram) / (pairs.sum(dim=1, keepdim=True) + followers)


def bigram_loss(training: Windows, held_out: Windows, vocab_size: int) -> float:
    """Mean loss in nats over the very tokens that a model's held-out loss covers."""
    probabilities = bigram_probabilities(training.tokens, vocab_size)
    windows = torch.stack([held_out[index]["input_ids"] for index in range(len(held_out))])
    return -probabilities[windows[:, :-1], windows[:, 1:]].log().mean().item()
