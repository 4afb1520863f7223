"""Model shapes to train from scratch, each with training settings that suit it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The defaults of the flags with these names."""

    max_steps: int
    batch_size: int
    sequence_length: int
    learning_rate: float


@dataclass(frozen=True)
class Preset:
    config: dict[str, Any]  # FLAConfig's arguments; without vocab_size, the tokenizer's size is used
    recipe: Recipe


PRESETS = {
    "tiny": Preset(
        dict(
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=2,
            num_heads=4,
            use_short_conv=True,
            initializer_range=0.06,
        ),
        Recipe(max_steps=1600, batch_size=8, sequence_length=128, learning_rate=3e-3),
    ),
    "small": Preset(
        dict(hidden_size=384, intermediate_size=1024, num_hidden_layers=6, num_heads=3, use_short_conv=True),
        Recipe(max_steps=1000, batch_size=16, sequence_length=512, learning_rate=2e-3),
    ),
    "base": Preset(
        dict(hidden_size=768, intermediate_size=2048, num_hidden_layers=12, num_heads=3, use_short_conv=True),
        Recipe(max_steps=1000, batch_size=16, sequence_length=1024, learning_rate=6e-4),
    ),
    "340M": Preset(
        dict(
            vocab_size=32000,
            hidden_size=1024,
            intermediate_size=2816,
            num_hidden_layers=24,
            num_heads=4,
            tie_word_embeddings=True,
        ),
        Recipe(max_steps=1000, batch_size=8, sequence_length=2048, learning_rate=3e-4),
    ),
    "1.3B": Preset(
        dict(
            vocab_size=32000,
            hidden_size=2048,
            intermediate_size=5632,
            num_hidden_layers=24,
            num_heads=4,
            tie_word_embeddings=False,
        ),
        Recipe(max_steps=1000, batch_size=4, sequence_length=2048, learning_rate=3e-4),
    ),
}


def _with_mixers(name: str, *mixers: str | dict[str, Any], **changes: Any) -> Preset:
    return Preset(PRESETS[name].config | changes | {"mixers": list(mixers)}, PRESETS[name].recipe)


PRESETS["tiny-hybrid"] = _with_mixers("tiny", "gla", {"type": "cascade", "num_heads": 4})
PRESETS["340M-hybrid"] = _with_mixers("340M", "gla", "gla", "gla", {"type": "cascade", "num_heads": 16})
_DELTA = {"type": "gated_delta", "expand_v": 1.0}
PRESETS["tiny-delta"] = _with_mixers("tiny", _DELTA | {"head_dim": 32}, {"type": "cascade", "num_heads": 4})
# The narrower MLP makes up for wider queries and keys than GLA's.
PRESETS["340M-delta"] = _with_mixers(
    "340M", *[_DELTA | {"head_dim": 128}] * 3, {"type": "cascade", "num_heads": 16}, num_heads=8, intermediate_size=2560
)
for _mixer in ("neighborhood", "heavily_compressed", "compressed_sparse", "minimax_sparse"):
    PRESETS[f"tiny-{_mixer.replace('_', '-')}"] = _with_mixers("tiny", "gla", _mixer)

CONFIG_RECIPE = Recipe(max_steps=1000, batch_size=8, sequence_length=512, learning_rate=6e-4)
SAVED_MODEL_RECIPE = Recipe(max_steps=1000, batch_size=8, sequence_length=512, learning_rate=1e-4)
