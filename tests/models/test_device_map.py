import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import DEVICE, assert_close
from tests.models.support import EXACT, HYBRID, left_padded, make_model, with_and_without_softmax

MAIN = 0 if DEVICE == "cuda" else "cpu"


@pytest.mark.parametrize("elsewhere", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("moved", "tied"), [(["model.layers.0"], True), (["model.layers.1", "model.norm", "lm_head"], False)], ids=str
)
@with_and_without_softmax
@torch.no_grad()
def test_a_split_model_equals_a_whole_one(mixers, moved, tied, elsewhere, tmp_path):
    model, batch = make_model(mixers=mixers, tie_word_embeddings=tied), left_padded(2, 7)
    model.save_pretrained(tmp_path)
    parts = ["model.embeddings", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    device_map = {part: elsewhere if part in moved else MAIN for part in parts}
    split = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    assert all(weight.device.type != DEVICE for weight in split.get_submodule(moved[0]).parameters())

    positions = torch.arange(7, device=DEVICE)[None] % 5
    for call in (batch, batch | {"position_ids": positions}):
        assert_close(split(**call).logits, model(**call).logits, EXACT)
    for options in ({}, {"num_beams": 2}):
        options |= batch | {"max_new_tokens": 4}
        assert torch.equal(split.generate(**options), model.generate(**options))


def test_an_automatic_map_keeps_blocks_whole(tmp_path):
    model, batch = make_model(mixers=HYBRID, num_hidden_layers=4), left_padded(2, 7)
    model.save_pretrained(tmp_path)
    room = {"cpu": 0} | {MAIN: int(0.7 * model.get_memory_footprint())}
    split = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="auto", max_memory=room, offload_folder=tmp_path / "offload"
    )
    assert set(split.hf_device_map.values()) == {MAIN, "disk"}
    assert max(name.count(".") for name in split.hf_device_map) == 2
    assert torch.equal(split.generate(**batch, max_new_tokens=4), model.generate(**batch, max_new_tokens=4))
