"""Layers and models, exported with a dynamic length, equal eager at every length."""

import pytest
import torch
from torch.export import Dim, export

from tests.helpers import DEVICE, assert_close
from tests.layers.sparse.support import KINDS, make
from tests.layers.support import CONVOLUTION, STEPPED, make_cascade, make_input, make_layer, make_stepped
from tests.models.support import make_model, make_tokens

LENGTHS = [1, 5, 30, 64, 65, 200]
TIME = {1: Dim("time")}
LAYERS = {
    "gla with a convolution": lambda: make_layer(torch.float32, **CONVOLUTION),
    **{name: lambda name=name: make_stepped(name, torch.float32) for name in STEPPED},
    "cascade": lambda: make_cascade(torch.float32, num_kv_heads=2),
    "cascade with a window": lambda: make_cascade(torch.float32, window=40),
    **{kind: lambda kind=kind: make(kind, torch.float32) for kind in KINDS},
}


def mask_like(x):
    return (torch.rand(x.shape[:2]) < 0.8).to(DEVICE).long()


def assert_exports(module, arguments_at, result=lambda x: x, **constants):
    example = arguments_at(140)
    shapes = dict.fromkeys(example, TIME) | dict.fromkeys(constants)
    exported = export(module, (), example | constants, dynamic_shapes=shapes).module()
    for length in LENGTHS:
        arguments = arguments_at(length) | constants
        assert_close(result(exported(**arguments)), result(module(**arguments)), 1e-4, f"at {length} tokens")


# Without a GPU, the models below stand for the sparse layers, which are slow to export.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu) if name in KINDS else name for name in LAYERS]
)
def test_a_layer(name):
    def arguments_at(length):
        return {"x": make_input(1, length, torch.float32).detach()}

    assert_exports(LAYERS[name]().eval(), arguments_at)


@pytest.mark.parametrize(
    "mixers",
    [["gla", "cascade"], ["neighborhood", "heavily_compressed"], ["compressed_sparse", "minimax_sparse"]],
    ids="+".join,
)
def test_a_model_with_padding(mixers):
    def arguments_at(length):
        tokens = make_tokens(2, length)
        return {"input_ids": tokens, "attention_mask": mask_like(tokens)}

    assert_exports(make_model(torch.float32, mixers=mixers), arguments_at, lambda x: x.logits, use_cache=False)
