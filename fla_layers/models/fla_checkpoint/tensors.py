"""Gives fla's tensors the names and shapes of ours, and refuses a checkpoint that does not fit its config."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.config import FLAConfig

_EMBEDDINGS, _HEAD = "model.embeddings.weight", "lm_head.weight"
_FAULTS_SHOWN = 8


class Slot(NamedTuple):
    """What one of fla's tensors must look like, and the tensors of ours that share its rows equally."""

    shape: list[int]
    targets: tuple[str, ...]


def convert_tensors(saved: dict[str, Tensor], config: FLAConfig) -> dict[str, Tensor]:
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in FLAForCausalLM(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes[_HEAD]
        saved = _without_tied_head(saved)
    slots = _layout(shapes, saved)
    _check_fit(saved, slots)
    converted: dict[str, Tensor] = {}
    for name, (_, targets) in slots.items():
        # Parameters that are views of one tensor would look tied to the tools that save and shard them.
        parts = [saved[name]] if len(targets) < 2 else [part.clone() for part in saved[name].chunk(len(targets))]
        converted |= dict(zip(targets, parts, strict=False))
    return converted


def _without_tied_head(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied weight may be saved under either name, or both."""
    saved = dict(saved)
    if (head := saved.pop(_HEAD, None)) is not None and not torch.equal(saved.setdefault(_EMBEDDINGS, head), head):
        raise ValueError(f"{_HEAD} differs from {_EMBEDDINGS}, expected equal tensors since tie_word_embeddings is set")
    return saved


def _layout(shapes: dict[str, list[int]], saved: dict[str, Tensor]) -> dict[str, Slot]:
    """By fla's names. The tensors tell which release wrote them; the config does not."""
    slots = {name: Slot(shape, (name,)) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if name.endswith(".g_norm.weight"):
            if (fused := name.replace("g_norm", "g_norm_swish_gate")) in saved:
                slots[fused] = slots.pop(name)
        elif name.endswith(".a_proj.weight"):
            # Early gated DeltaNets saved a parameter that they never read.
            if (unused := name.replace("a_proj.weight", "D")) in saved:
                slots[unused] = Slot(shape[:1], ())
        elif name.endswith(".gate_proj.weight"):
            up, doubled = name.replace("gate_proj", "up_proj"), [2 * shape[0], shape[1]]
            if up not in saved and name in saved and list(saved[name].shape) == doubled:
                slots[name] = Slot(doubled, (name, up))
                del slots[up]
    return slots


def _check_fit(saved: dict[str, Tensor], slots: dict[str, Slot]) -> None:
    faults = [f"{name} is unknown" for name in saved if name not in slots]
    for name, slot in slots.items():
        if name not in saved:
            faults.append(f"{name} is missing")
        elif list(saved[name].shape) != slot.shape:
            faults.append(f"{name} has shape {list(saved[name].shape)}, expected {slot.shape}")
        elif not saved[name].is_floating_point():
            faults.append(f"{name} has dtype {saved[name].dtype}, expected a floating one")
    if faults:
        rest = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
        raise ValueError(f"the tensors do not fit config.json: {'; '.join(faults[:_FAULTS_SHOWN])}{rest}")
