"""What `generate` and `chat` share: a model made ready to generate, its options and its limits."""

import argparse
import io
import sys
import time
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from fla_layers.cli.console import CommandError, report
from fla_layers.cli.data.round_trip import RoundTrip
from fla_layers.cli.loading import end_ids, load_saved, patch_if_hybrid
from fla_layers.cli.sampling import sampling_arguments

# For `shared_prefix_generate`, whatever the model was saved with.
SHARED_CACHE: dict[str, Any] = {"use_cache": True, "cache_implementation": None}


class FiniteLogitsCheck(LogitsProcessor):
    """Greedy search would take NaN for the likeliest token, and sampling would crash."""

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if not scores.amax(-1).isfinite().all():  # a suppressed token has -inf
            raise CommandError(
                "the logits are not finite: the model's weights are damaged, or its activations overflow"
            )
        return scores


def load_generator(options: argparse.Namespace, device: torch.device) -> tuple[Any, PreTrainedTokenizerBase]:
    model, tokenizer = load_saved(options.model, options.tokenizer)
    if type(model.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", False):
        raise CommandError(f"cannot generate with {options.model}: it holds an encoder, which predicts no next token")
    model.to(device)
    model.generation_config.eos_token_id = end_ids(model, tokenizer, options.tokenizer is None) or None
    try:
        patch_if_hybrid(model)
    except CommandError as error:  # the model is unchanged, and only slower
        report(f"Running on transformers' own code: {error}")
    return model, tokenizer


def start_decoding(model: Any, tokenizer: PreTrainedTokenizerBase, options: argparse.Namespace) -> dict[str, Any]:
    """Seeds the sampling, prepares standard output, and returns the arguments for `generate`."""
    if options.seed is None:
        torch.seed()
    else:
        torch.manual_seed(options.seed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page cannot hold all that a model may write
    # A model may have more ids than its tokenizer, and those have no text.
    unknown_ids = sorted(set(range(model.config.get_text_config().vocab_size)) - set(tokenizer.get_vocab().values()))
    return {
        "max_new_tokens": options.max_new_tokens,
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "remove_invalid_values": False,
        "logits_processor": LogitsProcessorList([FiniteLogitsCheck()]),
        "suppress_tokens": [*(model.generation_config.suppress_tokens or []), *unknown_ids] or None,
        **sampling_arguments(options),
    }


def check_encodable(text: str, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    round_trip = RoundTrip(tokenizer)
    round_trip.add(text)
    round_trip.check_suits(name)


def report_speed(prompt_tokens: int, new_tokens: int, started: float, device: torch.device, cached: int = 0) -> None:
    speed = new_tokens / (time.perf_counter() - started)
    prompt = f"{prompt_tokens:,} prompt tokens" + (f" ({cached:,} cached)" if cached else "")
    report(f"{prompt}, {new_tokens:,} new, {speed:,.1f} tokens/s on {device}")
