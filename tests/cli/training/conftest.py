import json

import pytest
import torch

from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.main import main
from tests.cli.training.support import DOCUMENTS, EXACT_FLAGS
from tests.models.support import HYBRID, TINY


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """The flags of a run from a small hybrid with tied weights, on a file of 20 lines."""
    folder = tmp_path_factory.mktemp("start")
    torch.manual_seed(0)
    config = FLAConfig(**TINY | {"vocab_size": 257}, mixers=HYBRID, tie_word_embeddings=True)
    FLAForCausalLM(config).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "lines.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return ["--model", folder / "model", "--data", folder / "lines.jsonl", *EXACT_FLAGS]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, start):
    """Tests must not change the folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *map(str, [*start, "--output-dir", folder])]) == 0
    return folder
