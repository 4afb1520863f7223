"""Whole optimizer steps of the GRPO and DPO trainers beside TRL's own, with the same settings."""

import gc
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from benchmarks.case import Case
from benchmarks.cases.shared_prefix import SMOLLM2
from benchmarks.measure import check_agreement, now_ms
from benchmarks.runner import Runner, Suite
from fla_layers.integrations.trl import SharedPrefixDPOTrainer, SharedPrefixGRPOTrainer

SMOLLM2_SHAPE: dict[str, Any] = {
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 1536,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
COMPLETIONS = 8  # of each prompt in GRPO
AGREEMENT = 0.05  # between the norms of the first gradients, where both sides learn from the same tokens
TRAINERS = {"GRPO": (SharedPrefixGRPOTrainer, trl.GRPOTrainer), "DPO": (SharedPrefixDPOTrainer, trl.DPOTrainer)}


class Subject(NamedTuple):
    path: str
    tokenizer: Any
    tokens: list[int]  # a text to cut prompts and completions from
    device: str


def random_smollm2(folder: str, shape: dict[str, Any] = SMOLLM2_SHAPE, device: str = "cuda") -> Subject:
    """Random weights, and a word for each id."""
    vocabulary = {"<end>": 0} | {f"w{index}": index for index in range(1, shape["vocab_size"])}
    words = Tokenizer(models.WordLevel(vocabulary))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    LlamaForCausalLM(LlamaConfig(**shape, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    return Subject(folder, tokenizer, torch.randint(1, shape["vocab_size"], (20_000,)).tolist(), device)


def real_smollm2(folder: str) -> Subject:
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    text = " ".join(topics["specialnames"].split())
    return Subject(SMOLLM2, tokenizer, tokenizer.encode(text, verbose=False), "cpu")


def cases(steps: int, warm_up: int, by_name: dict[str, dict[str, Any]]) -> list[Case]:
    """`prompts` is how many a step learns from. GRPO takes a micro-batch for each, and DPO one for all."""
    common = {"prompt_tokens": 1024, "completion_tokens": 64, "warm_up_steps": warm_up, "timed_steps": steps}
    return [Case(name, "optimizer step", settings=common | settings) for name, settings in by_name.items()]


def make_dataset(subject: Subject, settings: Any) -> Dataset:
    """Each row starts elsewhere in the text, so that only its completions share anything."""
    count = settings["prompts"] * (settings["warm_up_steps"] + settings["timed_steps"])
    prompt, own = settings["prompt_tokens"], settings["completion_tokens"] - 1  # TRL adds an end
    stride = (len(subject.tokens) - prompt - 2 * own) // count

    def texts(offset: int, length: int, lead: str = "") -> list[str]:
        pieces = (subject.tokens[row * stride + offset :][:length] for row in range(count))
        return [lead + subject.tokenizer.decode(piece).strip() for piece in pieces]

    columns = {"prompt": texts(0, prompt)}
    if settings["trainer"] == "DPO":
        columns |= {"chosen": texts(prompt, own, " "), "rejected": texts(prompt + own, own, " ")}
    return Dataset.from_dict(columns)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 100 / 100 for ids in completion_ids]


def make_trainer(kind: Any, subject: Subject, settings: Any, folder: str) -> Any:
    """TRL's defaults include float32 weights, bfloat16 autocast, gradient checkpointing and AdamW."""
    options = {
        "max_steps": settings["warm_up_steps"] + settings["timed_steps"],
        "pad_to_multiple_of": None,  # the lengths are fixed, so padding would only slow TRL down
        "logging_first_step": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if subject.device == "cpu":  # most CPUs are slower in bfloat16
        options |= {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False}
    given = {"train_dataset": make_dataset(subject, settings), "processing_class": subject.tokenizer}
    if settings["trainer"] == "DPO":
        config = trl.DPOConfig(folder, per_device_train_batch_size=settings["prompts"], max_length=None, **options)
    else:
        given["reward_funcs"] = reward
        config = trl.GRPOConfig(
            folder,
            num_generations=COMPLETIONS,
            per_device_train_batch_size=COMPLETIONS,
            gradient_accumulation_steps=settings["prompts"],
            max_completion_length=settings["completion_tokens"],
            generation_kwargs={"min_new_tokens": settings["completion_tokens"]},
            beta=settings["beta"],
            **options,
        )
    with mock.patch.dict(os.environ, CI="1"):  # or TRL reports each trainer to the Hub
        return kind(subject.path, args=config, **given)


class Clock(TrainerCallback):
    """Times each optimizer step, and the sampling within it."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._sampling_ms, self._started = 0.0, now_ms()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append({"ms": now_ms() - self._started, "sampling_ms": self._sampling_ms})

    def sampling(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started, result = now_ms(), sample(*args, **kwargs)
        self._sampling_ms += now_ms() - started
        return result


def time_steps(kind: Any, subject: Subject, settings: Any) -> dict[str, float]:
    """Medians of the steps after the warm-up. The memory is the peak of all that is allocated, weights included."""
    gc.collect()  # the other side's trainer
    with TemporaryDirectory() as folder:
        trainer, clock = make_trainer(kind, subject, settings, folder), Clock()
        trainer.add_callback(clock)
        if settings["trainer"] == "GRPO":
            trainer._generate_single_turn = partial(clock.sampling, trainer._generate_single_turn)
        if subject.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
    timed, first = clock.steps[settings["warm_up_steps"] :], trainer.state.log_history[0]
    figures = {name: statistics.median(step[name] for step in timed) for name in timed[0]}
    figures |= {"first_grad_norm": float(first["grad_norm"]), "tokens_in_a_step": first["num_tokens"]}
    return figures | ({"peak_mib": torch.cuda.max_memory_allocated() / 2**20} if subject.device == "cuda" else {})


def measure(make_subject: Callable[[str], Subject], runner: Runner, cases: Sequence[Case]) -> None:
    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        subject = make_subject(folder)
        for case in cases:
            with runner.case(case) as result:
                ours, stock = TRAINERS[case.settings["trainer"]]
                result["ours"] = time_steps(ours, subject, case.settings)
                if not runner.with_peer:
                    continue
                result["peer"] = {"name": f"TRL {trl.__version__}", **time_steps(stock, subject, case.settings)}
                # In bfloat16, rounding alone makes the sides sample other tokens.
                if case.settings["trainer"] == "DPO" or subject.device == "cpu":
                    norms = torch.tensor([result[side]["first_grad_norm"] for side in ("ours", "peer")])
                    result["difference"] = check_agreement([norms[0]], [norms[1]], AGREEMENT)


_GRPO = {"trainer": "GRPO", "prompts": 1, "beta": 0.0}
GPU_CASES = {
    "GRPO": _GRPO,
    "GRPO, 4 prompts, with reference": _GRPO | {"prompts": 4, "beta": 0.04},
    "DPO": {"trainer": "DPO", "prompts": 8},
}
CPU_CASES = {"GRPO": _GRPO, "DPO": {"trainer": "DPO", "prompts": 2}}
SUITES = {
    "trl": Suite(cases(5, 2, GPU_CASES), partial(measure, random_smollm2)),
    "trl-cpu": Suite(cases(2, 1, CPU_CASES), partial(measure, real_smollm2), device="cpu"),
}
