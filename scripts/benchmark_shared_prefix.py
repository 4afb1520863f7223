"""Times shared_prefix_generate beside plain generate, in one run, and counts the bytes of both caches."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LogitsProcessor

from fla_layers import shared_prefix_generate
from fla_layers.models.compat import CACHE_NAME
from scripts.benchmark_cases.report import add_json_flag, describe_machine, write_json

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
FIGURES = {
    "prefill_ms": "Prefill, ms",
    "decode_ms": "Decoding, ms a step",
    "total_ms": "Total, ms",
    "cache_bytes": "Cache, bytes",
}


class Case(NamedTuple):
    model: Any
    input_ids: Tensor
    attention_mask: Tensor
    new_tokens: int
    full_warm_up: bool  # on a GPU, kernels and memory are prepared for each shape


def smollm2_case() -> Case:
    """16 questions on the first 1,000 tokens of Python's help on compound statements."""
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    document = tokenizer.decode(tokenizer.encode(topics["compound"][:10_000])[:1000])
    chats = [[{"role": "user", "content": f"{document}\n\n{question}"}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return Case(model, batch["input_ids"], batch["attention_mask"], new_tokens=32, full_warm_up=False)


def llama_case(
    shape: dict[str, Any] = LLAMA_1B, rows: int = 64, shared: int = 8192, new_tokens: int = 128, device: str = "cuda"
) -> Case:
    """Random weights. Each row ends in 8 tokens of its own; with no padding, plain generate needs no mask."""
    torch.manual_seed(0)
    config = LlamaConfig(**shape, pad_token_id=0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        input_ids = torch.randint(1, config.vocab_size, (rows, shared + 8))
    input_ids[1:, :shared] = input_ids[0, :shared]
    return Case(model, input_ids, torch.ones_like(input_ids), new_tokens, full_warm_up=True)


CASES: dict[str, Callable[[], Case]] = {"smollm2": smollm2_case, "llama-1b": llama_case}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() * 1000


class FirstToken(LogitsProcessor):
    """Notes the scores of the first new token, and when they came."""

    def __init__(self) -> None:
        self.scores, self.time = torch.empty(0), 0.0

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if not self.time:
            self.scores, self.time = scores, now(scores.device)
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


def measure(generate: Callable[..., Any], case: Case) -> tuple[dict[str, float], Tensor, Tensor]:
    """The figures of one call, its new tokens, and the scores of the first."""
    first, device = FirstToken(), case.input_ids.device
    started = now(device)
    output = generate(
        case.input_ids,
        attention_mask=case.attention_mask,
        do_sample=False,
        min_new_tokens=case.new_tokens,
        max_new_tokens=case.new_tokens,
        logits_processor=[first],
        return_dict_in_generate=True,
    )
    ended = now(device)
    figures = {
        "prefill_ms": first.time - started,
        "decode_ms": (ended - first.time) / (case.new_tokens - 1),
        "total_ms": ended - started,
        "cache_bytes": storage_bytes(output[CACHE_NAME]),
    }
    return figures, output.sequences[:, -case.new_tokens :], first.scores.nan_to_num(torch.nan, neginf=0)


def compare(case: Case) -> dict[str, Any]:
    short = case._replace(input_ids=case.input_ids[:, -32:], attention_mask=case.attention_mask[:, -32:], new_tokens=3)
    results = []
    for name, generate in [("ours", partial(shared_prefix_generate, case.model)), ("plain", case.model.generate)]:
        print(f"Timing {name}", file=sys.stderr, flush=True)
        measure(generate, case if case.full_warm_up else short)
        results.append(measure(generate, case))
    (ours, tokens, scores), (plain, plain_tokens, plain_scores) = results
    return {
        **describe_machine(case.input_ids.is_cuda, "transformers"),
        "rows": len(tokens),
        "prompt_tokens": case.input_ids.shape[1],
        "new_tokens": case.new_tokens,
        "ours": ours,
        "plain": plain,
        "rows_that_agree": int((tokens == plain_tokens).all(1).sum()),
        # In bfloat16, rounding alone parts rows at near ties, so this tells rounding from a fault.
        "first_scores_difference": float((scores - plain_scores).norm() / plain_scores.norm()),
    }


def format_table(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
    lines = [
        f"{run['case']}: {run['rows']} rows of {run['prompt_tokens']:,} tokens, {run['new_tokens']} new; "
        f"{run['device']}, {versions}",
        "",
        "| | generate | shared_prefix_generate | Ratio |",
        "| --- | --- | --- | --- |",
    ]
    for key, label in FIGURES.items():
        plain, ours = run["plain"][key], run["ours"][key]
        lines.append(f"| {label} | {round(plain, 2):,} | {round(ours, 2):,} | {plain / ours:.2f} |")
    agreement = f"All tokens agree in {run['rows_that_agree']} of {run['rows']} rows"
    return "\n".join([*lines, "", f"{agreement}; the first scores differ by {run['first_scores_difference']:.1e}."])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "llama-1b" if torch.cuda.is_available() else "smollm2"
    parser.add_argument("--case", choices=CASES, default=default, help="default: llama-1b with a GPU, else smollm2")
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    if arguments.case == "llama-1b" and not torch.cuda.is_available():
        parser.error("case llama-1b needs a CUDA device")

    run = {"case": arguments.case, **compare(CASES[arguments.case]())}
    print(format_table(run))
    write_json(arguments.json, run)


if __name__ == "__main__":
    main()
