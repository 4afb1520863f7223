"""`generate`, with its first forward call turned into a pass over the tree of shared prefixes."""

from contextlib import nullcontext
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from fla_layers.layers import LevelCache
from fla_layers.models.causal_lm import FLAForCausalLM
from fla_layers.models.compat import CACHE_NAME, TOKENIZER_ARGUMENTS
from fla_layers.models.shared_prefix.refusals import check_batch, checked_options, language_model, refusal
from fla_layers.models.shared_prefix.replay import StepReplay, obstacle_to_replay
from fla_layers.models.shared_prefix.routes import route_for
from fla_layers.models.shared_prefix.tree import find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.ops._common.checks import check_flags

# Room for new tokens starts at this and then doubles, since a large max_new_tokens is seldom reached.
FIRST_RESERVE = 256
_EXPECTED_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict")


def shared_prefix_generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cuda_graph: bool | None = None,
    **generate_kwargs: Any,
) -> Any:
    """Returns what `model.generate` returns, but computes and stores once what rows have in common at their start.

    Args:
        model: An `FLAForCausalLM` or a Llama-style model of transformers, possibly wrapped by PEFT. A Llama-style
            model can serve no other caller until this returns.
        input_ids: [B, T], in any order. The shared prefixes are found here.
        attention_mask: [B, T], zero at padding, which must not end a row.
        cuda_graph: Whether to replay a Llama-style model's decoding steps as a CUDA graph. None does so where it can
            and where it pays; True raises where it cannot.
        generate_kwargs: The options of greedy search, sampling and beam search.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the model's feature or the option that stands in the way.
    """
    inner = language_model(model)
    if not hasattr(model, "generate"):
        raise TypeError(f"model is a {type(model).__name__}, which has no generate; pass the model inside it")
    check_batch(input_ids, attention_mask)
    options = checked_options(inner, generate_kwargs)
    takeover = _Takeover(inner, options, _choose_replay(inner, options, cuda_graph))
    generate: Any = model.generate
    with (
        takeover.route.installed(),
        nullcontext() if takeover.replay is None else takeover.replay.installed(inner),
        inner.register_forward_pre_hook(takeover.before_forward, with_kwargs=True),
        inner.register_forward_hook(takeover.after_forward, prepend=True),
    ):
        output = generate(input_ids=input_ids, attention_mask=attention_mask, **generate_kwargs)
    if takeover.cache is None:
        raise refusal(model, f"its generate never called {type(inner).__name__}")
    return output


def _choose_replay(model: nn.Module, options: Any, cuda_graph: bool | None) -> StepReplay | None:
    if cuda_graph is not None:
        check_flags(cuda_graph=cuda_graph)
    is_ours = isinstance(model, FLAForCausalLM)
    obstacle = "an FLACache is not updated in place" if is_ours else obstacle_to_replay(model, options.num_beams)
    if cuda_graph and obstacle:
        raise ValueError(f"cuda_graph is True, but {obstacle}")
    return None if obstacle or cuda_graph is False else StepReplay(required=bool(cuda_graph))


def _check_rows_end_in_tokens(mask: Tensor) -> None:
    if not mask[:, -1].all():
        fault = "has right padding" if mask.any(1).all() else "masks a whole row"
        raise ValueError(
            f"attention_mask {fault}, expected a last token to continue in every row: pad on the left. "
            "Without a mask, generate takes the pad id for padding"
        )


class _Takeover:
    """Hooks around the model's forward. The first call comes with the rows repeated for beams and for samples."""

    def __init__(self, model: Any, options: GenerationConfig, replay: StepReplay | None) -> None:
        self.route, self.replay = route_for(model), replay
        self.cache: Any = None
        self._options = options
        self._thread = get_ident()
        self._prompt: tuple[TreeWalk, Tensor, Tensor] | None = None  # during the first call
        self._steps = self._reserved = self._max_steps = self._max_room = 0

    def before_forward(self, model: Any, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if get_ident() != self._thread:
            return None
        inputs = {name: value for name, value in inputs.items() if name not in TOKENIZER_ARGUMENTS}
        if self.cache is None:
            return args, self._tree_inputs(model, inputs)
        if inputs.get(CACHE_NAME) is not self.cache:
            raise refusal(model, "it was called without its cache, by a logits processor or as longrope text grew long")
        # Beams fork at every step, which would leave the room unused.
        if self._steps == self._reserved and self._options.num_beams == 1:
            self._reserve()
        self._steps += 1
        return args, inputs | self.route.step_arguments()

    def after_forward(self, model: Any, args: tuple, output: Any) -> None:
        if self._prompt is None or get_ident() != self._thread:
            return
        walk, mask, last_of_row = self._prompt
        self._prompt = None
        self.cache = output[CACHE_NAME] = self.route.cache_after(walk, mask)
        # Keys leave a window a room at a time, so rooms must not outgrow it.
        windows = [cache.window for cache in walk.caches if isinstance(cache, LevelCache) and cache.window]
        self._max_room = min(windows, default=self._max_steps)
        output["logits"] = output.logits[0, last_of_row.to(output.logits.device), None]

    def _reserve(self) -> None:
        wanted = max(min(self._steps, self._max_room), FIRST_RESERVE)
        room = max(min(wanted, self._max_steps - self._steps), 1)
        self.cache.reserve(room)
        self._reserved += room
        if self.replay is not None:
            self.replay.start_room(room)

    def _tree_inputs(self, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        for name, value in inputs.items():
            is_blank = value is None or (isinstance(value, bool | dict) and not value)
            if not is_blank and name not in (*_EXPECTED_INPUTS, CACHE_NAME):
                raise refusal(model, f"its generate adds {name} to the prompt")
        if inputs.get(CACHE_NAME) is not None and inputs[CACHE_NAME].get_seq_length():
            raise refusal(model, "its generate starts from a cache that is not empty")
        input_ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
        if mask is not None and mask.shape != input_ids.shape:
            raise refusal(model, "its generate reshapes attention_mask")
        mask = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.to(input_ids.device).bool()
        _check_rows_end_in_tokens(mask)
        if positions is not None and (positions.ndim != 2 or (positions[:, -1] != mask.sum(1) - 1).any()):
            raise refusal(model, "its position_ids do not simply count the tokens")

        tree = find_tree(input_ids, mask)
        walk = TreeWalk(tree, input_ids.device, keep_caches=True)
        last_tokens, last_of_row = tree.places[:, -1].cpu().unique(return_inverse=True)
        self._prompt = walk, mask, last_of_row
        new_tokens = _max_new_tokens(self._options, mask.shape[1])
        self._max_steps = new_tokens - 1  # the last token is never fed back
        return {
            "input_ids": tree.tokens[None].to(input_ids.device),
            "logits_to_keep": last_tokens.to(input_ids.device),
            "return_dict": True,
            **self.route.tree_arguments(walk, mask, longest=mask.shape[1] + new_tokens),
        }


def _max_new_tokens(options: Any, prompt_length: int) -> int:
    """At least as many as `generate` will make."""
    if options.max_new_tokens is not None:
        return options.max_new_tokens
    # The default max_length, unlike a given one, does not count the prompt.
    may_be_default = options.max_length == options._get_default_generation_params()["max_length"]
    return options.max_length - (0 if may_be_default else prompt_length)
