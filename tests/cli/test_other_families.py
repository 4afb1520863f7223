"""`evaluate` and `generate` on hybrids, and on attention that Llama lacks."""

import json

import pytest
import torch

from fla_layers.cli import decoding, evaluation
from fla_layers.cli.main import main
from fla_layers.integrations.patching.swaps import is_patched
from tests.cli.support import save_tokenizer
from tests.helpers import DEVICE
from tests.integrations.support import HYBRIDS, UNUSUAL, Oracle, stock_model

WORDS = [3 + 7 * n % 47 for n in range(30)]
QUICK = ("qwen3_5_text", "mamba2", "gpt_oss")


@pytest.fixture(
    params=[pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in [*HYBRIDS, *UNUSUAL, "gemma2"]]
)
def saved(request, tmp_path):
    model = stock_model(request.param)
    model.save_pretrained(folder := tmp_path / "model")
    (tmp_path / "text.txt").write_text("".join(f"w{word} " for word in WORDS))
    return (
        Oracle(model),
        ["--model", str(folder), "--tokenizer", save_tokenizer(tmp_path / "words")],
        str(tmp_path / "text.txt"),
    )


def test_a_document_of_several_passes_is_scored_as_in_one(saved, monkeypatch, capsys):
    oracle, flags, text = saved
    monkeypatch.setattr(evaluation, "tokens_per_pass", lambda model: 8)
    main(["evaluate", *flags, "--data", text, "--precision", "float32"])
    ids = torch.tensor([[1, *WORDS]], device=DEVICE)
    expected = torch.nn.functional.cross_entropy(oracle(ids).logits[0, :-1], ids[0, 1:])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_prefix_file_gives_the_text_of_whole_prompts(saved, capsys):
    _, flags, text = saved
    command, prompts = ["generate", *flags, "--max-new-tokens", "3"], ["w4", "w9 w5 w6"]
    main([*command, *(f"--prompt={' '.join(f'w{word}' for word in WORDS)} {prompt}" for prompt in prompts)])
    whole = capsys.readouterr().out
    main([*command, "--prefix-file", text, *(f"--prompt={prompt}" for prompt in prompts)])
    assert whole.strip() and capsys.readouterr().out == whole


@pytest.mark.parametrize(
    ("options", "cache", "patched"),
    [({}, None, True), ({}, "static", True), ({"hidden_act": "gelu"}, None, False)],
    ids=["usual", "static cache", "beyond patch"],
)
def test_generate_patches_a_hybrid_if_it_can(tmp_path, monkeypatch, capsys, options, cache, patched):
    model = stock_model("qwen3_5_text", **options)
    model.generation_config.suppress_tokens = [0, 1, 2, *range(50, 61)]
    expected = Oracle(model).generate(torch.tensor([WORDS], device=DEVICE), max_new_tokens=3)[0, -3:]
    model.generation_config.update(cache_implementation=cache, disable_compile=True, _from_model_config=False)
    model.save_pretrained(tmp_path)
    seen, patch = [], decoding.patch_if_hybrid
    monkeypatch.setattr(decoding, "patch_if_hybrid", lambda model: (seen.append(model), patch(model)))
    flags = ["--model", save_tokenizer(tmp_path), "--max-new-tokens", "3"]
    assert main(["generate", *flags, "--prompt", " ".join(f"w{word}" for word in WORDS)]) == 0
    out, err = capsys.readouterr()
    assert out.split() == [f"w{word}" for word in expected.tolist()]
    assert is_patched(seen[0].get_decoder()) == patched != ("cannot patch" in err)
