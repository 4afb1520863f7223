"""`shared_prefix_generate` beside plain `generate`: their times, and the bytes of their caches."""

from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LogitsProcessor

from benchmarks.case import Case
from benchmarks.measure import DEVICE, difference, now_ms
from benchmarks.runner import Runner, Suite
from fla_layers import shared_prefix_generate
from fla_layers.layers import LevelCache
from fla_layers.models.cache import ModelCache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is this text about?",
    "What is a compound statement made of?",
    "What does the else clause of a loop do?",
    "Which statements control the flow of a program?",
    "Which keyword starts an exception handler?",
    "How does a while loop end?",
    "How many clauses can an if statement have?",
    "When is the expression of a for loop evaluated?",
    "Why must nested statements be indented?",
    "Where does a clause header end?",
    "Can a suite stand on the same line as its header?",
    "Does a semicolon bind tighter than a colon?",
    "Is a class definition a compound statement?",
    "Summarise the text in one sentence.",
    "Explain the break statement to a beginner.",
    "Give an example of an if statement.",
]
LLAMA_1B = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}


class Batch(NamedTuple):
    model: Any
    input_ids: Tensor
    attention_mask: Tensor
    new_tokens: int
    full_warm_up: bool  # on a GPU, kernels and memory are prepared for each shape


def smollm2_batch() -> Batch:
    """16 questions on the first 1,000 tokens of Python's help on compound statements."""
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    document = tokenizer.decode(tokenizer.encode(topics["compound"][:10_000])[:1000])
    chats = [[{"role": "user", "content": f"{document}\n\n{question}"}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return Batch(model, batch["input_ids"], batch["attention_mask"], new_tokens=32, full_warm_up=False)


def llama_batch(shape: dict[str, Any] = LLAMA_1B, rows: int = 64, shared: int = 8192, new_tokens: int = 128) -> Batch:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, pad_token_id=0), dtype=torch.bfloat16)
    return random_batch(model.eval(), rows, shared, new_tokens)


def random_batch(model: Any, rows: int, shared: int, new_tokens: int) -> Batch:
    """Each row ends in 8 tokens of its own; with no padding, plain generate needs no mask."""
    input_ids = torch.randint(1, model.config.vocab_size, (rows, shared + 8), device=DEVICE)
    input_ids[1:, :shared] = input_ids[0, :shared]
    return Batch(model, input_ids, torch.ones_like(input_ids), new_tokens, full_warm_up=True)


class FirstToken(LogitsProcessor):
    """Notes the scores of the first new token, and when they came."""

    def __init__(self) -> None:
        self.scores, self.time = torch.empty(0), 0.0

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if not self.time:
            self.scores, self.time = scores, now_ms()
        return scores


def storage_bytes(root: object) -> int:
    """The memory behind all tensors that `root` leads to, spare room included, each allocation once."""
    sizes, seen, waiting = {}, set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            sizes[item.device, item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
        elif not isinstance(item, type):
            waiting += getattr(item, "__dict__", {}).values()
            waiting += [getattr(item, name, None) for name in getattr(item, "__slots__", ())]
    return sum(sizes.values())


def key_value_bytes(cache: Any) -> int:
    """Without the recurrent states, of which each row has its own on both sides."""
    if isinstance(cache, ModelCache):
        return sum(layer.nbytes for layer in cache.layer_caches if isinstance(layer, LevelCache))
    return storage_bytes([[getattr(layer, name, None) for name in ("keys", "values")] for layer in cache.layers])


def time_call(generate: Callable[..., Any], batch: Batch) -> tuple[dict[str, float], Tensor, Tensor]:
    """The figures of one call, its new tokens, and the scores of the first."""
    first = FirstToken()
    started = now_ms()
    output = generate(
        batch.input_ids,
        attention_mask=batch.attention_mask,
        do_sample=False,
        min_new_tokens=batch.new_tokens,
        max_new_tokens=batch.new_tokens,
        logits_processor=[first],
        return_dict_in_generate=True,
    )
    ended, cache = now_ms(), output["cache" if "cache" in output else "past_key_values"]
    figures = {
        "prefill_ms": first.time - started,
        "decode_ms": (ended - first.time) / (batch.new_tokens - 1),
        "total_ms": ended - started,
        "cache_bytes": storage_bytes(cache),
        "key_value_bytes": key_value_bytes(cache),
    }
    return figures, output.sequences[:, -batch.new_tokens :], first.scores.nan_to_num(torch.nan, neginf=0)


def compare(batch: Batch, with_peer: bool, rounds: int = 1) -> dict[str, Any]:
    """The figures of each side are those of its median call."""
    short = Batch(batch.model, batch.input_ids[:, -32:], batch.attention_mask[:, -32:], 3, False)

    def warm_and_time(generate: Callable[..., Any]) -> tuple[dict[str, float], Tensor, Tensor]:
        time_call(generate, batch if batch.full_warm_up else short)
        calls = [time_call(generate, batch) for _ in range(rounds)]
        return sorted(calls, key=lambda call: call[0]["total_ms"])[rounds // 2]

    ours, tokens, scores = warm_and_time(partial(shared_prefix_generate, batch.model))
    result = {
        "rows": len(tokens),
        "prompt_tokens": batch.input_ids.shape[1],
        "new_tokens": batch.new_tokens,
        "ours": ours,
    }
    if with_peer:
        result["plain"], plain_tokens, plain_scores = warm_and_time(batch.model.generate)
        result["rows_that_agree"] = int((tokens == plain_tokens).all(1).sum())
        # In bfloat16, rounding alone parts rows at near ties, so this tells rounding from a fault.
        result["first_scores_difference"] = difference([scores], [plain_scores])
    return result


def measure(make_batch: Callable[[], Batch], runner: Runner, cases: Sequence[Case]) -> None:
    with runner.case(cases[0]) as result:
        result |= compare(make_batch(), runner.with_peer)


SUITES = {
    "llama-1b": Suite([Case("llama-1b", "generate")], partial(measure, llama_batch)),
    "smollm2": Suite([Case("smollm2", "generate")], partial(measure, smollm2_batch), device="cpu"),
}
