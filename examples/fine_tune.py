"""Fine-tune a model of transformers on packed text, with one line that moves it onto this package's ops.

Each paragraph of the text is a document. A batch's documents are laid end to end without padding, and `patch` keeps
them apart. What is saved is an ordinary model, which loads without this package.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
    set_seed,
)

import fla_layers
from fla_layers.cli import flags

MAX_LENGTH = 2048  # of a document; longer ones are cut into several
DOCUMENTS_PER_STEP = 8
REPORTS = 10
NEW_TOKENS = 40


def read_documents(file: Path, tokenizer: Any) -> list[dict[str, list[int]]]:
    documents = []
    for paragraph in filter(str.strip, re.split(r"\n\s*\n", file.read_text("utf-8-sig"))):
        ids = [*tokenizer.encode(paragraph.strip()), tokenizer.eos_token_id]
        # A last piece of one token would have nothing to predict.
        documents += [{"input_ids": ids[start : start + MAX_LENGTH]} for start in range(0, len(ids) - 1, MAX_LENGTH)]
    return documents


def with_lora(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model  # only this option needs peft

    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def train(model: Any, documents: Any, options: argparse.Namespace) -> list[float]:
    """Returns the losses that were reported on the way."""
    has_gpu = torch.cuda.is_available()
    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        learning_rate=options.learning_rate or (2e-4 if options.lora else 2e-5),
        per_device_train_batch_size=DOCUMENTS_PER_STEP,
        bf16=has_gpu and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=has_gpu,
        logging_steps=max(options.steps // REPORTS, 1),
        save_strategy="no",
        report_to=[],
        seed=options.seed,
    )
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), documents)
    trainer.train()
    return [report["loss"] for report in trainer.state.log_history if "loss" in report]


def continuation(model: Any, tokenizer: Any, prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.eval().generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0])


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=flags.path, help="a UTF-8 file with blank lines between its documents")
    parser.add_argument("output", type=flags.path, help="the folder to save the model in")
    parser.add_argument("--model", default="Qwen/Qwen3.5-0.8B", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--steps", type=flags.count, default=100, help="batches to learn from (default: %(default)s)")
    parser.add_argument("--learning-rate", type=flags.fraction, help="(default: 2e-5, or 2e-4 with --lora)")
    parser.add_argument("--lora", type=flags.count, metavar="RANK", help="train adapters, and save them merged")
    parser.add_argument("--prompt", default="The", help="to continue after training (default: %(default)s)")
    parser.add_argument("--seed", type=flags.seed, default=0, help="of all that is random (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} is no file")
    if options.output.is_file() or any(options.output.glob("*")):
        parser.error(f"{options.output} is in use, expected a new or empty folder")

    set_seed(options.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    try:
        documents = read_documents(options.text, tokenizer)
    except UnicodeDecodeError as error:
        parser.error(f"{options.text} is not UTF-8: {error}")
    if not documents:
        parser.error(f"{options.text} holds no text")

    # Small updates would be rounded away in bfloat16 weights. Trainer's autocast still computes in it.
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    fla_layers.patch(model, return_logits=False)  # the logits would take most of the memory
    model = with_lora(model, options.lora) if options.lora else model
    losses = train(model, documents, options)
    model = model.merge_and_unload() if options.lora else model

    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    print(f"\nThe loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model is in {options.output}\n")
    print(continuation(model, tokenizer, options.prompt))


if __name__ == "__main__":
    main(sys.argv[1:])
