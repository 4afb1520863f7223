import json
import math
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForMaskedLM, GenerationConfig

from fla_layers.cli.configs import build_preset
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.generate import MAX_PREFIX_BYTES
from fla_layers.cli.main import main
from fla_layers.cli.presets import PRESETS
from fla_layers.cli.standard_input import MAX_INPUT
from tests.cli.chat_support import pipe_in
from tests.cli.support import CHECKOUT, LINE, offline_environment, python_command, run_python
from tests.forks import run_forked
from tests.models.shared_prefix.support import llama_style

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


@pytest.mark.parametrize(
    ("content", "flags", "prompt"),
    [
        ("The naïve fox".encode(), [], "The naïve fox"),
        ("mask.\r\nThe naïve\r\n".encode("utf-8-sig"), [], "mask.\nThe naïve"),
        (" mask.\n\n".encode("utf-16"), [], " mask.\n"),
        ("The naïve\n".encode("cp1252"), ["--encoding", "cp1252"], "The naïve"),
        (b"not read", ["--prompt", "-"], "-"),
    ],
)
def test_without_the_flag_the_prompt_is_standard_input(generate, trained, monkeypatch, content, flags, prompt):
    expected = generate(trained, "--prompt", prompt, "--max-new-tokens", "3").out
    pipe_in(monkeypatch, content)
    out, err = generate(trained, "--max-new-tokens", "3", *flags)
    assert out == expected and err.splitlines()[-1].startswith(f"{len(prompt.encode())} prompt tokens")


def test_standard_input_follows_a_prefix_file(generate, trained, monkeypatch, tmp_path):
    (tmp_path / "prefix.txt").write_text(LINE + "The ", encoding="utf-8")
    pipe_in(monkeypatch, "naïve fox\n")
    assert generate(trained, "--prefix-file", str(tmp_path / "prefix.txt"), "--max-new-tokens", "5").out == " paid\n"


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"", [], "standard input is empty"),
        (b"\xef\xbb\xbf \r\n", [], "empty or blank"),
        (b"a\ncaf\xe9", [], "standard input, line 2: byte 0xe9 is not valid UTF-8"),
        ("naïve".encode(), ["--encoding", "cp1252"], "standard input is UTF-8, which cp1252 would garble"),
        pytest.param(b"a" * (MAX_INPUT + 1), [], "more than 4,000,000 bytes", id="too long"),
    ],
)
def test_bad_standard_input_is_refused(refusal, trained, monkeypatch, content, flags, words):
    pipe_in(monkeypatch, content)
    assert words in refusal("generate", "--model", trained, *flags)


def test_the_device_is_the_one_named(generate, refusal, trained):
    flags = ["--prompt", "The naïve fox", "--max-new-tokens", "5", "--device"]
    out, err = generate(trained, *flags, "cpu")
    assert out == " paid\n" and err.endswith("on cpu\n")
    assert "--device is 'cuda:99'" in refusal("generate", "--model", trained, *flags, "cuda:99")


def test_a_prompt_that_is_not_text_is_refused(refusal, trained):
    assert "prompt 2 holds bytes" in refusal("generate", "--model", trained, "--prompt", "a", "--prompt", "caf\udce9")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_refused(refusal, trained, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "model")
    os.truncate(folder / name, 100)
    line = refusal("generate", "--model", folder, "--prompt", "a")
    assert "cannot load " in line and f" {folder}: " in line


def test_missing_weights_are_not_made_up(refusal, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    weights = load_file(trained / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "lack model.norm.weight" in refusal("generate", "--model", folder, "--prompt", "a")


@pytest.mark.parametrize("run", [run_forked, pytest.param(run_python, marks=pytest.mark.slow)])
def test_a_hub_model_out_of_reach_gets_one_line(tmp_path, run):
    result = run(SCRIPT, "--model", "owner/name", "--prompt", "a", cwd=tmp_path, HF_HOME=str(tmp_path))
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


def save_llama_style(folder, model_type="llama", **generation_options):
    model = llama_style(model_type, vocab_size=257, max_position_embeddings=200)
    model.generation_config = GenerationConfig(**generation_options)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ((LINE * 2).encode(), []),
        ((LINE * 2).replace("\n", "\r\n").encode("utf-8-sig"), []),
        ((LINE * 2).encode("utf-16"), ["--encoding", "utf-16"]),
        ((LINE * 2).encode("utf-16-be"), ["--encoding", "utf-16-be"]),
    ],
    ids=["plain", "mark and CRLF", "UTF-16", "named encoding"],
)
def test_a_prefix_file_comes_before_each_prompt(generate, trained, tmp_path, content, flags):
    (tmp_path / "prefix.txt").write_bytes(content)
    prompts = ["--prompt", "The naïve fox", "--prompt", "", "--prompt", "The", "--max-new-tokens", "11"]
    out, err = generate(trained, "--prefix-file", str(tmp_path / "prefix.txt"), *prompts, *flags)
    assert out == " paid 5 €\nThe naïve \n naïve fox\n"
    assert f"{6 * len(LINE.encode()) + 17} prompt tokens, 33 new" in err


def test_a_prefix_file_gives_a_llama_model_the_text_of_whole_prompts(generate, tmp_path):
    saved_options = {
        "eos_token_id": [*range(97, 110)],
        "pad_token_id": 33,
        "repetition_penalty": 1.5,
        "use_cache": False,
    }
    folder = save_llama_style(tmp_path / "model", suppress_tokens=[*range(32), *range(127, 257)], **saved_options)
    prefix, prompts = "<|endoftext|> is text. " * 4, ["a", "a longer one", "", "b", "cd"]
    (tmp_path / "prefix.txt").write_text(prefix)
    whole = generate(folder, "--max-new-tokens", "9", *(f"--prompt={prefix}{prompt}" for prompt in prompts)).out
    flags = ["--max-new-tokens", "9", "--prefix-file", str(tmp_path / "prefix.txt")]
    assert generate(folder, *flags, *(f"--prompt={prompt}" for prompt in prompts)).out == whole
    lengths = [len(line) for line in whole.splitlines()]
    assert lengths != sorted(lengths)  # a row ended before its turn to be written


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "takes one text file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(b"PK\3\4\0\0"), "binary"),
        (lambda path: path.write_bytes(b"caf\xe9"), "--encoding cp1252"),
        (lambda path: path.write_bytes(b"a" * (MAX_PREFIX_BYTES + 1)), "limit for --prefix-file is 4,000,000"),
        (lambda path: path.write_text("a" * 195), "196 tokens, and --max-new-tokens adds 5; the model's limit is 200"),
    ],
)
def test_a_bad_prefix_file_is_refused(refusal, tmp_path, make, words):
    make(file := tmp_path / "prefix.txt")
    folder = save_llama_style(tmp_path / "model")
    line = refusal("generate", "--model", folder, "--prefix-file", file, "--prompt", "a", "--max-new-tokens", "5")
    assert str(file) in line and words in line


def test_a_model_that_cannot_share_a_prefix_is_refused(refusal, tmp_path):
    (tmp_path / "prefix.txt").write_text("text")
    flags = ["--prefix-file", tmp_path / "prefix.txt", "--prompt", "a", "--max-new-tokens", "5"]
    assert "attention interface" in refusal("generate", "--model", save_llama_style(tmp_path / "m", "bloom"), *flags)


def test_an_encoding_without_a_file_is_refused(refusal, trained):
    assert "applies to --prefix-file" in refusal(
        "generate", "--model", trained, "--prompt", "a", "--encoding", "cp1252"
    )


@pytest.mark.parametrize("flags", [[], ["--sample"], ["--prefix-file", "prefix.txt"]])
@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_weights_that_are_not_finite_give_no_text(refusal, trained, tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("checkpoints")))
    Path("prefix.txt").write_text("text")
    weights = load_file(trained / "model.safetensors")
    weights[name][0] = math.nan
    save_file(weights, "model.safetensors")
    assert "the logits are not finite" in refusal("generate", "--model", ".", "--prompt", "a", *flags)


def test_weights_that_the_config_leaves_out_are_not_dropped(refusal, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    assert "no place for the weight model.layers.1." in refusal("generate", "--model", folder, "--prompt", "a")


def test_an_encoder_is_refused(refusal, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertForMaskedLM(BertConfig(vocab_size=257, **sizes)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert "it holds an encoder" in refusal("generate", "--model", tmp_path, "--prompt", "a")


def test_no_text_comes_from_beyond_the_models_last_position(generate, refusal, tmp_path, capsys):
    folder = save_llama_style(tmp_path, suppress_tokens=[*range(32), *range(127, 257)])
    line = refusal("generate", "--model", folder, "--prompt", "a", "--prompt", "a" * 200)
    assert "prompt 2 has 200 tokens; the model's limit is 200" in line
    fitting = generate(folder, "--prompt", "a" * 195, "--max-new-tokens", "5").out
    assert main(["generate", "--model", str(folder), "--prompt", "a" * 195]) == 1
    out, err = capsys.readouterr()
    assert out == fitting and "cut off at the model's limit of 200 tokens" in err
