import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from fla_layers.cli.loading import build_preset
from fla_layers.cli.main import main
from fla_layers.cli.presets import PRESETS
from tests.cli.support import CHECKOUT, offline_environment, python_command, run_python

SCRIPT = CHECKOUT / "scripts" / "generate.py"


@pytest.fixture
def generate(capsys):
    def run(model, *flags):
        capsys.readouterr()
        assert main(["generate", "--model", str(model), *flags]) == 0
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """Like the large presets, it has far more ids than its tokenizer. Its own settings ask for sampling."""
    folder = tmp_path_factory.mktemp("untrained")
    tiny = PRESETS["tiny"]
    model, tokenizer = build_preset(replace(tiny, config=tiny.config | {"vocab_size": 32000}))
    model.generation_config = GenerationConfig(do_sample=True, suppress_tokens=[*range(32), *range(127, 257)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_only_the_continuations_go_to_standard_output(generate, trained):
    out, err = generate(trained, "--prompt", "The naïve fox", "--prompt", "fox paid 5 € for", "--max-new-tokens", "11")
    assert out == " paid 5 €\n a 🦊 mas\n"
    assert err.count("11 new") == err.count("tokens/s") == 2


def test_ids_that_the_tokenizer_lacks_are_never_chosen(generate, untrained):
    assert len(generate(untrained, "--prompt", "a", "--max-new-tokens", "20", "--sample").out) == 21


def test_decoding_is_greedy_unless_asked_to_sample(generate, untrained):
    def text(*flags):
        return generate(untrained, "--prompt", "a", "--max-new-tokens", "10", *flags).out

    greedy = text()
    assert text("--seed", "1") == text("--top-k", "1") == text("--top-p", "1e-6") == greedy
    assert text("--temperature", "1e-4", "--seed", "1") == greedy
    assert text("--sample", "--seed", "1") == text("--temperature", "1", "--seed", "1") != greedy
    assert text("--sample") != text("--sample")


@pytest.mark.parametrize(("prompt", "tokens"), [("", 1), ("<|endoftext|>", 13)])
def test_a_prompt_is_plain_text_and_may_be_empty(generate, trained, prompt, tokens):
    assert f"{tokens} prompt tokens, 1 new" in generate(trained, "--prompt", prompt, "--max-new-tokens", "1").err


def test_a_prompt_that_is_not_text_is_refused(refusal, trained):
    assert "prompt 2 holds bytes" in refusal("generate", "--model", trained, "--prompt", "a", "--prompt", "caf\udce9")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_refused(refusal, trained, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "model")
    os.truncate(folder / name, 100)
    assert f"cannot load {folder}" in refusal("generate", "--model", folder, "--prompt", "a")


def test_missing_weights_are_not_made_up(refusal, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    weights = load_file(trained / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "lack model.norm.weight" in refusal("generate", "--model", folder, "--prompt", "a")


def test_a_hub_model_out_of_reach_gets_one_line(tmp_path):
    result = run_python(SCRIPT, "--model", "owner/name", "--prompt", "a", cwd=tmp_path, HF_HOME=str(tmp_path))
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot load owner/name, which is no folder here, from the Hub" in line


def test_text_streams_as_utf8_and_a_closed_pipe_ends_it_quietly(trained):
    command = python_command(SCRIPT, "--model", trained, "--prompt", "The naïve fox", "--max-new-tokens", "3000")
    environment = offline_environment(PYTHONIOENCODING="ascii")
    expected = " paid 5 €".encode()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        start = process.stdout.read(len(expected))
        process.stdout.close()
        err = process.stderr.read().decode()
    assert start == expected
    assert process.returncode == 1  # it was still writing
    assert "Error" not in err and "error" not in err
