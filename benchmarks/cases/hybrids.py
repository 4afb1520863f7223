"""Hybrid models of transformers, and the ways to speed them up."""

import sys
from collections.abc import Collection, Mapping
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import DEVICE, Work

DTYPE = torch.bfloat16
LINEAR, FULL = "linear_attention", "full_attention"
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "granite-4.0-h-350m": {
        "model_type": "granitemoehybrid",
        "layer_types": [FULL if layer in (10, 13, 17, 27) else LINEAR for layer in range(32)],
        "vocab_size": 100352,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.246,
        "logits_scaling": 3,
        "rms_norm_eps": 1e-5,
    },
}
OURS, CONVOLUTION = "fla_layers", "causal_conv1d"
PEERS = "fla", "liger_kernel", "mamba_ssm", CONVOLUTION


class Contestant(NamedTuple):
    packages: tuple[str, ...] = ()  # whose kernels it must run
    models: Collection[str] = tuple(SHAPES)
    return_logits: bool = False  # for `patch`
    step_options: Mapping[str, Any] = {}  # for the model's forward

    @property
    def ours(self) -> bool:
        return OURS in self.packages

    def in_use(self) -> tuple[str, ...]:
        """A peer also gets the fast convolution, where that is installed."""
        convolution = self.packages and not self.ours and find_spec(CONVOLUTION)
        return (*self.packages, CONVOLUTION) if convolution else self.packages


# fla has no part in transformers' Mamba-2 layers, and Liger does not patch Granite 4.
CONTESTANTS = {
    "fla": Contestant(("fla",), ["Qwen3.5-0.8B"]),
    "fla and Liger": Contestant(("fla", "liger_kernel"), ["Qwen3.5-0.8B"]),
    # With this vocabulary and 8,192 tokens, Liger's loss takes 64 at a time by default, and 1,024 with this option.
    "fla and Liger with larger chunks": Contestant(
        ("fla", "liger_kernel"), ["Qwen3.5-0.8B"], step_options={"chunk_mem_const": 32}
    ),
    "mamba_ssm": Contestant(("mamba_ssm",), ["granite-4.0-h-350m"]),
    "ours": Contestant((OURS,)),
    "ours with logits": Contestant((OURS,), return_logits=True),
    "transformers alone": Contestant(),
}


def take_over_process(contestant: Contestant) -> None:
    """For good: transformers binds the peers that it finds as it loads a model's code, and Liger changes classes."""
    wanted = contestant.in_use()
    for package in PEERS:
        if package not in wanted and sys.modules.setdefault(package, None):  # type: ignore[arg-type]
            raise RuntimeError(f"{package} is already loaded, expected a fresh process")
    for package in wanted:
        import_module(package)  # transformers would swallow the error
    if "liger_kernel" in wanted:
        import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5()


def build(name: str, contestant: Contestant, **changes: Any) -> Any:
    """With the same random weights for every contestant."""
    shape = SHAPES[name] | changes
    config = AutoConfig.for_model(**shape, num_hidden_layers=len(shape["layer_types"]), tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    return import_module(OURS).patch(model, return_logits=contestant.return_logits) if contestant.ours else model


def entry_points(call: Work, packages: Collection[str]) -> dict[str, list[str]]:
    """By package, the functions through which `call` enters it. Raises ValueError if one is never entered."""
    entered: dict[str, set[str]] = {package: set() for package in packages}

    def module(frame: FrameType | None) -> str:
        return str(frame.f_globals.get("__name__")) if frame else ""

    def watch(frame: FrameType, event: str, _: object) -> None:
        package = module(frame).partition(".")[0]
        if event == "call" and package in entered and module(frame.f_back).partition(".")[0] != package:
            entered[package].add(f"{module(frame)}.{frame.f_code.co_name}")

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    if idle := [package for package, functions in entered.items() if not functions]:
        raise ValueError(f"the model never called {', '.join(idle)}; not timing it")
    return {package: sorted(functions) for package, functions in entered.items()}
