"""lm-evaluation-harness on a local task. `make test-libraries` runs this file."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from fla_layers import FLAForCausalLM
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE
from tests.models.support import HYBRID, make_model

FIXTURES = Path(__file__).parents[1] / "models/fixtures/saved"
END = 23  # these bytes suit the fixtures' vocabulary too
DOCUMENT = torch.randint(END, (2600,), generator=torch.Generator().manual_seed(0)).tolist()
TEXT = bytes(DOCUMENT).decode()


def saved(folder, **options):
    make_model(**{"vocab_size": 257, "mixers": HYBRID} | options).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def response(folder, output_type, model_args=(), **task):
    (folder / "data.jsonl").write_text(json.dumps({"text": TEXT, "start": TEXT[:-5], "end": TEXT[-5:]}))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    task |= {"task": "long", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (folder / "long.yaml").write_text(json.dumps(task | {"output_type": output_type, "target_delimiter": ""}))
    tasks = TaskManager(include_path=folder, include_defaults=False).load(["long"])
    model = HFLM(str(folder), device=DEVICE, dtype="float64", prefix_token_id=END, **dict(model_args))
    return evaluate(model, tasks, bootstrap_iters=0)["samples"]["long"][0]["filtered_resps"][0]


def rolling(folder, **model_args):
    return response(folder, "loglikelihood_rolling", model_args, doc_to_text="", doc_to_target="text")


def load(folder):
    return FLAForCausalLM.from_pretrained(folder, dtype=torch.float64).to(DEVICE)


@torch.no_grad()
def logprobs(folder, ids):
    ids = torch.tensor([ids], device=DEVICE)
    return load(folder)(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None]).flatten()


@pytest.mark.slow
def test_a_long_document_is_scored_whole_unless_the_user_sets_a_length(tmp_path):
    expected = logprobs(saved(tmp_path), [END, *DOCUMENT]).sum().item()
    assert rolling(tmp_path) == pytest.approx(expected, rel=1e-10)
    cut = rolling(tmp_path, max_length=2048)
    assert not math.isclose(cut, expected, rel_tol=1e-5)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_ctx": 2048}))
    assert rolling(tmp_path) == cut


@pytest.mark.parametrize("batch_size", [1, "auto"])
def test_a_model_of_an_earlier_release_scores_a_long_document_whole(batch_size, tmp_path):
    shutil.copytree(FIXTURES / "gla", tmp_path, dirs_exist_ok=True)
    byte_tokenizer().save_pretrained(tmp_path)
    expected = logprobs(tmp_path, [END, *DOCUMENT]).sum().item()
    assert rolling(tmp_path, batch_size=batch_size) == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
def test_a_continuation_sees_all_of_a_long_context(tmp_path):
    expected = logprobs(saved(tmp_path), DOCUMENT)[-5:].sum().item()
    actual, _ = response(tmp_path, "loglikelihood", doc_to_text="start", doc_to_target="end")
    assert actual == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
def test_generation_sees_all_of_a_long_prompt(tmp_path):
    model, ids = load(saved(tmp_path)), torch.tensor([DOCUMENT], device=DEVICE)
    whole, cut = (model.generate(x, attention_mask=x >= 0, max_new_tokens=8)[0, -8:] for x in (ids, ids[:, -2040:]))
    options = {"until": ["never"], "max_gen_toks": 8, "do_sample": False}
    actual = response(tmp_path, "generate_until", doc_to_text="text", doc_to_target="end", generation_kwargs=options)
    assert actual == byte_tokenizer().decode(whole) != byte_tokenizer().decode(cut)
