"""The tree pass and the decoding step on their own, without `generate`."""

import pytest
import torch

from fla_layers.models.compat import CACHE_NAME
from fla_layers.models.shared_prefix import tree as tree_module
from fla_layers.models.shared_prefix.routes import route_for
from fla_layers.models.shared_prefix.tree import find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.models.shared_prefix.support import left_padded, llama_style, ours, random_rows
from tests.models.support import gradients, make_tokens


def run_tree(model, route, input_ids, mask, keep_caches):
    tree = find_tree(input_ids, mask)
    walk = TreeWalk(tree, input_ids.device, keep_caches)
    logits = model(tree.tokens[None].to(DEVICE), **route.tree_arguments(walk, mask, longest=100)).logits
    return logits[0, tree.places.to(DEVICE)], walk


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
        logits, _ = run_tree(model, route, input_ids, mask, keep_caches=False)
        assert_close(gradients(model, logits[mask].sin().sum()), expected, TOLERANCE[torch.float32])


@pytest.mark.gpu
@torch.no_grad()
def test_a_decoding_step_replays_as_a_cuda_graph(every_prefix_a_level):
    model, (input_ids, mask) = llama_style(), left_padded(random_rows(0, longest_piece=40))
    steps = make_tokens(6, len(input_ids))[..., None]
    tokens, positions = steps[0].clone(), mask.sum(1, keepdim=True)

    def decode(as_graph):
        route, outputs = route_for(model), []
        with route.installed():
            _, walk = run_tree(model, route, input_ids, mask.bool(), keep_caches=True)
            cache = route.cache_after(walk, mask)
            cache.reserve(len(steps))
            arguments = {"position_ids": positions, CACHE_NAME: cache, **route.step_arguments()}
            graph = torch.cuda.CUDAGraph()
            for number, step in enumerate(steps):
                tokens.copy_(step)
                positions.copy_(mask.sum(1, keepdim=True) + number)
                if not as_graph or number == 0:  # the first step compiles the kernels
                    logits = model(tokens, **arguments).logits
                else:
                    if number == 1:
                        with torch.cuda.graph(graph):
                            logits = model(tokens, **arguments).logits
                    graph.replay()
                outputs.append(logits.clone())
        return torch.cat(outputs, 1)

    eager = decode(as_graph=False)
    assert_close(decode(as_graph=True), eager, TOLERANCE[torch.float32])
    whole_mask = torch.nn.functional.pad(mask, (0, len(steps)), value=1)
    whole = model(torch.cat([input_ids, *steps], 1), whole_mask, (whole_mask.cumsum(1) - 1).clamp_min(0))
    assert_close(eager, whole.logits[:, -len(steps) :], TOLERANCE[torch.float32])
