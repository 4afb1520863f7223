import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from fla_layers.cli.data.token_file import write_token_file
from fla_layers.cli.data.tokenizing import Tokens

CHECKOUT = Path(__file__).parents[2]
LINE = "The naïve fox paid 5 € for a 🦊 mask.\n"
TEXT = LINE * 60
QUICK = ["--max-steps", "2", "--batch-size", "4", "--sequence-length", "48"]
WORDS = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"w{number}": number for number in range(3, 50)}
BOS_AND_EOS = {"bos_token": "<s>", "eos_token": "</s>"}


def save_tokenizer(folder, special_tokens=BOS_AND_EOS, words=WORDS, template=None):
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(folder)
    return str(folder)


def read_log(folder):
    return json.loads((folder / "training_log.json").read_text())


def losses(folder):
    return [entry["loss"] for entry in read_log(folder)["history"] if "loss" in entry]


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def token_file(folder, documents, vocab_size=2**15, limit=None):
    tokens = (Tokens(np.array(ids, np.int32), 0, True) for ids in documents)
    return write_token_file(folder / "tokens", tokens, vocab_size, limit)


def python_command(*arguments):
    return [sys.executable, *map(str, arguments)]


def offline_environment(**variables):
    return os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | variables


def run_python(*arguments, cwd, **variables):
    environment = offline_environment(**variables)
    return subprocess.run(python_command(*arguments), cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
