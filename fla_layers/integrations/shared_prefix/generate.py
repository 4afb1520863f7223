"""`generate`, with its first forward call turned into a pass over the tree of shared prefixes."""

from contextlib import AbstractContextManager, closing, nullcontext
from threading import get_ident
from typing import Any, cast

import torch
from torch import Tensor, nn

from fla_layers.integrations.patching.recognition import fixed_rope_length
from fla_layers.integrations.shared_prefix.refusals import (
    all_modules,
    check_adapters,
    check_batch,
    checked_options,
    language_model,
)
from fla_layers.integrations.shared_prefix.routes import route_for
from fla_layers.models.compat import CACHE_NAME, TOKENIZER_ARGUMENTS
from fla_layers.models.generation.cache_growth import CacheGrowth
from fla_layers.models.generation.replay import RunAhead, StepReplay, obstacle_in_model, wants_replay
from fla_layers.models.inputs import IGNORED_ARGUMENTS, check_other_arguments
from fla_layers.models.shared_prefix import PrefixCache
from fla_layers.models.shared_prefix.errors import refusal
from fla_layers.models.shared_prefix.resumption import Resumption
from fla_layers.models.shared_prefix.tree import find_tree
from fla_layers.models.shared_prefix.walk import TreeWalk
from fla_layers.runtime.sequences import to_device

_EXPECTED_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict")


def shared_prefix_generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    prefix_cache: PrefixCache | None = None,
    cuda_graph: bool | None = None,
    **generate_kwargs: Any,
) -> Any:
    """Returns what `model.generate` returns, but computes and stores once what rows have in common at their start.

    Args:
        model: An `FLAForCausalLM`, or a Llama-style or hybrid model of transformers, possibly wrapped by PEFT. A model
            of transformers can serve no other caller until this returns.
        input_ids: [B, T], in any order. The shared prefixes are found here.
        attention_mask: [B, T], zero at padding, which must not end a row.
        prefix_cache: Gives the prefixes that earlier calls have read or generated, and keeps those of this one.
        cuda_graph: Whether to replay the decoding steps as a CUDA graph. None does so where it can and where it pays;
            True raises where it cannot.
        generate_kwargs: The options of greedy search, sampling and beam search.

    Raises:
        CannotSharePrefixes: A `ValueError` that names the model's feature or the option that stands in the way.
    """
    inner = language_model(model)
    if not hasattr(model, "generate"):
        raise TypeError(f"model is a {type(model).__name__}, which has no generate; pass the model inside it")
    if _is_starting(inner):
        # This function has been put in the place of the `generate` that it calls.
        owner: Any = model if hasattr(type(model), "generate") else inner
        return type(owner).generate(owner, input_ids=input_ids, attention_mask=attention_mask, **generate_kwargs)
    check_adapters(model)
    check_batch(input_ids, attention_mask)
    check_other_arguments({name: generate_kwargs.pop(name, None) for name in IGNORED_ARGUMENTS})
    if (kinds := generate_kwargs.get("mm_token_type_ids")) is not None and not kinds.any():
        del generate_kwargs["mm_token_type_ids"]  # a processor gives them for plain text too
    options = checked_options(inner, generate_kwargs)
    new_tokens = _max_new_tokens(options, input_ids.shape[1])
    beams = "beam search changes the cache at every step" if options.num_beams > 1 else None
    replay = None  # of one step less than there are tokens, since the last is never fed back
    if wants_replay(cuda_graph, lambda: beams or obstacle_in_model(inner)):
        replay = StepReplay(inner, new_tokens - 1, required=bool(cuda_graph))
    hooks, generate = _ForwardHooks(inner, options, new_tokens, replay is not None), cast(Any, model.generate)
    # A step too many would show in a cache that is continued or kept, and a streamer might change the model.
    if replay is not None and not (hooks.route.is_continued or prefix_cache or generate_kwargs.get("streamer")):
        generate_kwargs["stopping_criteria"] = [*(generate_kwargs.get("stopping_criteria") or ()), RunAhead(replay)]
    with (
        _served_by(prefix_cache, inner, input_ids.shape[1] + new_tokens) as hooks.resumption,
        nullcontext() if replay is None else closing(replay),
        hooks.route.installed(replay),
        inner.register_forward_pre_hook(hooks.before_forward, with_kwargs=True),
        inner.register_forward_hook(hooks.after_forward, prepend=True),
    ):
        # Given these hooks, the generate of our models and of patched ones starts no replay of its own.
        output = generate(input_ids=input_ids, attention_mask=attention_mask, **generate_kwargs)
        if hooks.cache is None:
            raise refusal(model, f"its generate never called {type(inner).__name__}")
    return output


def _served_by(prefix_cache: PrefixCache | None, model: Any, longest: int) -> AbstractContextManager[Resumption | None]:
    if prefix_cache is None:
        return nullcontext()
    if not isinstance(prefix_cache, PrefixCache):
        raise TypeError(f"prefix_cache is a {type(prefix_cache).__name__}, expected a PrefixCache")
    if (limit := fixed_rope_length(model.get_decoder())) is not None and longest - 1 > limit:
        raise refusal(model, f"beyond {limit} tokens, its rotary frequencies are not those of the keys in prefix_cache")
    return prefix_cache._serving(model, all_modules(model))


def _is_starting(model: nn.Module) -> bool:
    """Whether this thread has hooked `model` for a call that has not read its prompt yet."""
    owners = (getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values())
    return any(isinstance(owner, _ForwardHooks) and owner.is_starting for owner in owners)


def _check_rows_end_in_tokens(mask: Tensor) -> None:
    if not mask[:, -1].all():
        fault = "has right padding" if mask.any(1).all() else "masks a whole row"
        raise ValueError(
            f"attention_mask {fault}, expected a last token to continue in every row: pad on the left. "
            "Without a mask, generate takes the pad id for padding"
        )


class _ForwardHooks:
    """Hooks around the model's forward. The first call comes with the rows repeated for beams and for samples."""

    def __init__(self, model: Any, options: Any, new_tokens: int, replayed: bool) -> None:
        self.route = route_for(model)
        self.cache: Any = None
        self.resumption: Resumption | None = None
        self._new_tokens, self._replayed, self._has_beams = new_tokens, replayed, options.num_beams > 1
        # Beams fork at every step, which would leave reserved memory unused.
        self._growth = None if self._has_beams else CacheGrowth(new_tokens - 1)
        self._end_ids = _end_ids(options)
        self._thread = get_ident()
        self._prompt: tuple[TreeWalk, Tensor, Tensor, Tensor] | None = None  # during the first call

    @property
    def is_starting(self) -> bool:
        return self.cache is None and get_ident() == self._thread

    def before_forward(self, model: Any, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if get_ident() != self._thread:
            return None
        inputs = {name: value for name, value in inputs.items() if name not in TOKENIZER_ARGUMENTS}
        if self.cache is None:
            return args, self._tree_inputs(model, inputs)
        if inputs.get(self.route.cache_name) is not self.cache:
            raise refusal(model, "it was called without its cache, by a logits processor or as longrope text grew long")
        if self.resumption is not None and not self._has_beams:
            self.resumption.before_step(inputs["input_ids"], self._end_ids)
        if self._growth is not None and not self._replayed:  # a replay reserves its own
            self._growth.before_step(inputs[self.route.cache_name])
        return args, inputs | self.route.step_arguments()

    def after_forward(self, model: Any, args: tuple, output: Any) -> None:
        if self._prompt is None or get_ident() != self._thread:
            return
        walk, input_ids, mask, last_of_row = self._prompt
        self._prompt = None
        self.cache = output[self.route.cache_name] = self.route.cache_after(walk, input_ids, mask)
        if self._growth is not None and self.resumption is None:  # after a hit, it would only delay the first token
            self._growth.reserve_first(self.cache)
        logits = output.logits[0].index_select(0, to_device(last_of_row, output.logits.device))
        output["logits"] = (logits if self.resumption is None else self.resumption.after_prompt(logits))[:, None]

    def _tree_inputs(self, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        for name, value in inputs.items():
            is_blank = value is None or (isinstance(value, bool | dict) and not value)
            if not is_blank and name not in (*_EXPECTED_INPUTS, self.route.cache_name):
                raise refusal(model, f"its generate adds {name} to the prompt")
        if (cache := inputs.get(CACHE_NAME)) is not None and cache.get_seq_length():
            raise refusal(model, "its generate starts from a cache that is not empty")
        input_ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
        if mask is not None and mask.shape != input_ids.shape:
            raise refusal(model, "its generate reshapes attention_mask")
        mask = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.to(input_ids.device).bool()
        _check_rows_end_in_tokens(mask)
        if positions is not None and (positions[..., -1] != mask.sum(1) - 1).any():
            raise refusal(model, "its position_ids do not simply count the tokens")

        if self.resumption is None:
            walk = TreeWalk(find_tree(input_ids, mask), input_ids.device, keep_caches=True)
        else:
            walk = self.resumption.walk(input_ids, mask)
        tree = walk.tree
        last_tokens, last_of_row = tree.places[:, -1].cpu().clamp_min(0).unique(return_inverse=True)
        self._prompt = walk, input_ids, mask, last_of_row
        return {
            "input_ids": to_device(tree.tokens[None], input_ids.device),
            "logits_to_keep": to_device(last_tokens, input_ids.device),
            "return_dict": True,
            **self.route.tree_arguments(walk, mask, longest=mask.shape[1] + self._new_tokens),
        }


def _end_ids(options: Any) -> set[int]:
    """The last token of a row, or the padding that follows it."""
    given = (x for x in (options.eos_token_id, options.pad_token_id) if x is not None)
    return {token for ids in given for token in torch.as_tensor(ids).flatten().tolist()}


def _max_new_tokens(options: Any, prompt_length: int) -> int:
    """At least as many as `generate` will make."""
    if options.max_new_tokens is not None:
        return options.max_new_tokens
    # The default max_length, unlike a given one, does not count the prompt.
    may_be_default = options.max_length == options._get_default_generation_params()["max_length"]
    return options.max_length - (0 if may_be_default else prompt_length)
