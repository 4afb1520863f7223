"""The indexers of a model learn under any loss, and a reported evaluation loss has nothing of theirs."""

import pytest
import torch

from fla_layers import FLAForCausalLM, FLAForSequenceClassification, shared_prefix_logprobs
from tests.helpers import assert_close
from tests.models.support import LOSS, gradients, make_model, make_tokens
from tests.models.test_sparse_mixers import INDEXED, indexer_weights, language_loss


@pytest.mark.parametrize("kind", [FLAForCausalLM, FLAForSequenceClassification])
def test_evaluation_mode_gives_the_gradients_of_training_and_the_bare_loss(kind):
    model, tokens = make_model(kind=kind, **INDEXED), make_tokens(2, 21)
    labels = tokens if kind is FLAForCausalLM else tokens[:, 0] % 2
    evaluated = model(tokens, labels=labels).loss
    with torch.no_grad():
        assert torch.equal(evaluated, model(tokens, labels=labels).loss)
    trained = model.train()(tokens, labels=labels).loss
    assert trained > evaluated
    found, expected = (torch.autograd.grad(loss, [*model.parameters()]) for loss in (evaluated, trained))
    for gradient, wanted in zip(found, expected, strict=True):
        assert wanted.any()
        assert_close(gradient, wanted, LOSS)


LOSSES = {
    "on logits": lambda model, tokens: language_loss(model(tokens).logits, tokens),
    "on logits, though labels came": lambda model, tokens: language_loss(model(tokens, labels=tokens).logits, tokens),
    "on hidden states": lambda model, tokens: (model.model(tokens)[0] @ model.lm_head.weight[0]).mean(),
    "on hidden states, though labels came": lambda model, tokens: (
        model(tokens, labels=tokens, output_hidden_states=True).hidden_states[-1] @ model.lm_head.weight[0]
    ).mean(),
    "shared prefixes": lambda model, tokens: -shared_prefix_logprobs(model, tokens).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_of_the_callers_lowers_the_indexers_and_leaves_the_other_gradients_alone(name):
    model, tokens = make_model(**INDEXED).train(), make_tokens(2, 21)
    indexers = indexer_weights(model)
    found = torch.autograd.grad(LOSSES[name](model, tokens), indexers)
    scaled = torch.autograd.grad(1024 * LOSSES[name](model, tokens), indexers)
    own = torch.autograd.grad(model(tokens, return_indexer_loss=True).indexer_loss, indexers)
    for gradient, larger in zip(found, scaled, strict=True):
        assert gradient.any()
        assert_close(larger, 1024 * gradient, LOSS)
    assert torch.cosine_similarity(*(torch.cat([x.flatten() for x in part]) for part in (found, own)), 0) > 0.5

    model.config.indexer_loss_weight *= 2
    loss = LOSSES[name](model, tokens)
    assert_close(torch.autograd.grad(loss, indexers[0], retain_graph=True)[0], 2 * found[0], LOSS)
    for weight in indexers:
        weight.requires_grad_(False)
    assert_close(gradients(model, loss), gradients(model, LOSSES[name](model, tokens)), LOSS)


def test_the_mask_of_the_indexers_loss_holds_under_a_loss_of_the_callers():
    model, tokens = make_model(mixers=["gla", *INDEXED["mixers"]], num_hidden_layers=3), make_tokens(2, 21)
    early = (torch.arange(21, device=tokens.device) < 15).expand(2, 21)

    def taught(mask):
        loss = language_loss(model(tokens, indexer_loss_mask=mask).logits, tokens)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, indexer_weights(model))])

    assert_close(taught(early) + taught(~early), taught(None), LOSS)
