"""The tree pass on its own, without `generate`."""

import pytest
import torch

from fla_layers.models.shared_prefix import tree as tree_module
from fla_layers.models.shared_prefix.routes import route_for
from fla_layers.models.shared_prefix.tree import find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import left_padded, llama_style, ours, random_rows
from tests.models.support import gradients


def run_tree(model, route, input_ids, mask):
    tree = find_tree(input_ids, mask)
    walk = TreeWalk(tree, input_ids.device, keep_caches=False)
    logits = model(tree.tokens[None].to(DEVICE), **route.tree_arguments(walk, mask, longest=100)).logits
    return logits[0, tree.places.to(DEVICE)]


@pytest.mark.parametrize("make", [lambda: ours(mixers=["gla", "cascade"]), llama_style], ids=["hybrid", "llama"])
@pytest.mark.parametrize("min_saved", [1, 12])
def test_gradients_flow_through_the_tree_with_checkpointing(monkeypatch, make, min_saved):
    monkeypatch.setattr(tree_module, "MIN_SAVED_TOKENS", min_saved)
    model, (input_ids, mask) = make().train(), left_padded(random_rows(0))
    mask, positions = mask.bool(), (mask.cumsum(1) - 1).clamp_min(0)
    expected = gradients(model, model(input_ids, mask, positions).logits[mask].sin().sum())
    model.gradient_checkpointing_enable()
    route = route_for(model)
    with route.installed():
        logits = run_tree(model, route, input_ids, mask)
        assert_close(gradients(model, logits[mask].sin().sum()), expected, TOLERANCE[torch.float32])
