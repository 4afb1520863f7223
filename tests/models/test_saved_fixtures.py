"""Models that an earlier release saved must open, and give the logits that they gave then.

Never save a fixture again to make this pass. For a new mixer: python -m tests.models.test_saved_fixtures NAME
"""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.layers.registry import MIXERS, parse_entry
from tests.helpers import DEVICE, TOLERANCE, assert_close

FIXTURES = Path(__file__).parent / "fixtures" / "saved"
# A second block with the options that add weights or change the maths, after one with the defaults.
SECOND_BLOCK = {
    "gla": {"use_short_conv": True, "conv_bias": True, "num_kv_heads": 1, "feature_map": "silu", "clamp_min": -0.05},
    "gated_delta": {"num_v_heads": 4, "conv_bias": True, "allow_neg_eigval": True, "output_gate_activation": "sigmoid"},
    "kda": {"num_v_heads": 4, "expand_v": 0.5, "use_short_conv": False, "lower_bound": -5.0},
    "mamba2": {"n_groups": 2, "use_bias": True, "D_has_hdim": True, "norm_before_gate": True, "dt_limit": [0.01, 0.05]},
    "cascade": {"window": 4, "num_kv_heads": 1, "rotary_dim": 4, "qkv_bias": True, "o_bias": True},
    "neighborhood": {"kernel_size": 3, "dilation": 2, "num_kv_heads": 1, "rotary_dim": 4, "qkv_bias": True},
    "heavily_compressed": {"block_size": 3, "window": 2, "o_groups": 2, "yarn_factor": 4.0, "yarn_length": 8},
    "compressed_sparse": {"block_size": 2, "window": 2, "top_k": 3, "index_num_heads": 16, "index_head_dim": 4},
    "minimax_sparse": {"block_size": 3, "top_k": 2, "num_kv_heads": 2, "index_head_dim": 4},
}
BOTH_BLOCKS = {"gated_delta": {"head_dim": 4}, "kda": {"head_dim": 4}, "mamba2": {"state_size": 4}}


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.filterwarnings("error:The saved config has the unknown options")
@torch.no_grad()
def test_a_saved_model_of_each_mixer_gives_its_logits(mixer):
    folder = FIXTURES / mixer
    assert folder.is_dir(), f"the mixer {mixer} has no saved model; see the top of this file"
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, trust_remote_code=False, output_loading_info=True
    )
    assert not any(loading.values()), loading
    assert {parse_entry(entry)[0] for entry in model.config.mixers} == {mixer}
    runpy.run_path(folder / "modeling_fla_layers.py")  # what trust_remote_code=True imports
    expected = load_file(folder / "expected.safetensors")
    logits = model.to(DEVICE)(expected["input_ids"].to(DEVICE)).logits
    assert_close(logits, expected["logits"], TOLERANCE[torch.float64])


def test_no_mixer_with_a_saved_model_is_gone():
    assert {folder.name for folder in FIXTURES.iterdir()} <= MIXERS.keys()


@torch.no_grad()
def save_fixture(mixer):
    (folder := FIXTURES / mixer).mkdir(parents=True)
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 16, "num_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
    first = {"type": mixer, **BOTH_BLOCKS.get(mixer, {})}
    model = FLAForCausalLM(FLAConfig(**sizes, mixers=[first, first | SECOND_BLOCK.get(mixer, {})])).eval()
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    input_ids = torch.randint(24, (1, 20))
    save_file({"input_ids": input_ids, "logits": model.double()(input_ids).logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    save_fixture(sys.argv[1])
