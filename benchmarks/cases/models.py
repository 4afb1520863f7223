"""The models that the cases run: ours, and fla's with the same weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.measure import DEVICE
from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.presets import PRESETS
from fla_layers.models.fla_checkpoint.tensors import convert_tensors

DTYPE = torch.bfloat16
SHALLOW = {"num_hidden_layers": 4}  # enough to compile every kernel of a hybrid

SPARSE_MIXERS = ("neighborhood", "heavily_compressed", "compressed_sparse", "minimax_sparse")
# The 340M-hybrid, with a sparse mixer in the place of its attention.
SPARSE_HYBRIDS = {f"340M-{mixer.replace('_', '-')}": mixer for mixer in SPARSE_MIXERS}


def random_model(name: str, **changes: Any) -> Any:
    """A preset, one of `SPARSE_HYBRIDS`, or "llama": a Llama of the 340M preset's width, depth and vocabulary."""
    if name == "llama":
        shape = {key: value for key, value in PRESETS["340M"].config.items() if key != "num_heads"} | changes
        config: Any = LlamaConfig(**shape, num_attention_heads=16, max_position_embeddings=8192)
    elif name in SPARSE_HYBRIDS:
        *recurrent, attention = PRESETS["340M-hybrid"].config["mixers"]
        return random_model("340M-hybrid", mixers=[*recurrent, attention | {"type": SPARSE_HYBRIDS[name]}], **changes)
    else:
        config = FLAConfig(**PRESETS[name].config | changes)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def twin_models(dtype: torch.dtype = DTYPE, seed: int = 0, **changes: Any) -> dict[str, Any]:
    """The 340M preset by side, both with the weights of fla's."""
    from fla.models import GLAConfig, GLAForCausalLM

    config = PRESETS["340M"].config | changes
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        ours, peer = FLAForCausalLM(FLAConfig(**config)), GLAForCausalLM(GLAConfig(**config))
    weights = convert_tensors(peer.state_dict(), ours.config)
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            weight.copy_(weights[name])
    return {"ours": ours.to(dtype), "fla": peer.to(dtype)}


def models_by_side(preset: str, with_peer: bool, **changes: Any) -> dict[str, Any]:
    """fla's hybrids need the flash-attn package, so only the 340M has a twin."""
    return twin_models(**changes) if with_peer and preset == "340M" else {"ours": random_model(preset, **changes)}


def damp_blocks(model: Any) -> None:
    """At their usual size, 24 random blocks amplify rounding until it hides a fault. Time is the same."""
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data *= 0.01
