"""The docs' Python blocks run, their links and paths lead somewhere, and the API reference is current."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from docs import make_api
from fla_layers import FLAConfig, FLAForCausalLM
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.forks import run_forked
from tests.integrations.support import stock_model
from tests.models.support import HYBRID, TINY

CHECKOUT = Path(__file__).parents[1]
MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# What the pages presuppose: folders of saved models, names that the reader has defined, and torchrun.
SAVED_MODELS = ["runs/mine", "runs/demo", "my-run"]
QUESTIONS = """
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("runs/mine")
document, questions = "The fox is red. ", ["What is red?", "Is it?"]
"""
MODEL = """
import torch, fla_layers
model = fla_layers.FLAForCausalLM.from_pretrained("runs/mine")
"""
COMPLETIONS = """
input_ids, advantages = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 0]]), torch.tensor([1.0, -1.0])
attention_mask, completion_mask = input_ids > 0, input_ids > 2
"""
GIVEN = {
    "README.md": QUESTIONS,
    "docs/shared-prefixes.md": QUESTIONS + MODEL,
    "docs/shared-prefix-training.md": MODEL + COMPLETIONS,
}
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def read(page):
    return (CHECKOUT / page).read_text(encoding="utf-8")


def program(text):
    """The Python blocks, each on the lines that it has in the page, so that a traceback gives those."""
    lines = []
    for block in FENCED.finditer(text):
        if block[2] in ("python", "py"):
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(block[1]) for line in block[3].splitlines()]
    return "\n".join(lines)


def prose(text):
    return FENCED.sub("", text)


def anchors(text):
    """As GitHub makes them from headings."""
    slugs = [re.sub(r"[^\w -]", "", title.lower()) for title in re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)]
    slugs = [slug.replace(" ", "-") for slug in slugs]
    return {f"{slug}-{n}" if (n := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)}


def broken_links(file):
    text = re.sub(r"`[^`]*`", "", prose(file.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = file.parent / path if path else file
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
            yield link


def missing_paths(text):
    """Words in backticks that name a Python file, or start with a folder of ours. A path may leave out its start."""
    tops = ["fla_layers", "benchmarks", "docs", "examples", "scripts", "tests", ".ci"]
    found = [path for top in tops for path in [CHECKOUT / top, *(CHECKOUT / top).rglob("*")]]
    folders = {*tops, *(path.name for path in found if path.is_dir() and path.parent.name == "fla_layers")}
    for span in re.findall(r"`([^`]+)`", prose(text)):
        for word in re.findall(r"(?<!\S)[\w.*-]+(?:/[\w.*-]*)*(?=\s|::|$)", span):
            is_path = word.endswith(".py") or ("/" in word and word.partition("/")[0] in folders)
            if is_path and not any(path.match(word) for path in found):
                yield word


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("workspace"), byte_tokenizer()
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = FLAForCausalLM(FLAConfig(**TINY | ids | {"vocab_size": len(tokenizer)}, mixers=HYBRID))
    for name in SAVED_MODELS:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    stock_model("qwen3_5_text").save_pretrained(folder / "Qwen/Qwen3.5-0.8B")  # a folder comes before the Hub
    stock_model("llama", num_hidden_layers=4).save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(CHECKOUT / "tests/models/fixtures/fla/hybrid", folder / "checkpoints/gla")
    return folder


@pytest.mark.parametrize("page", [page for page in MANUAL if program(read(page))])
def test_python_blocks_run(page, workspace, tmp_path):
    """In a process for each page, since a page may register a mixer or join a process group."""
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    source = f"{GIVEN.get(page, '')}\nexec(compile({program(read(page))!r}, {str(CHECKOUT / page)!r}, 'exec'))"
    torchrun = ONE_RANK if "init_process_group" in source else {}
    done = run_forked("-c", source, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **torchrun)
    assert done.returncode == 0, done.stderr


def test_every_block_is_found():
    for page in MANUAL:
        assert "```" not in prose(read(page)), page
    assert program("a\n```python\nx\n```\n```sh\nls\n```\n- b\n  ```python\n  y\n  ```") == "\n\nx\n\n\n\n\n\n\ny"


@pytest.mark.parametrize("page", [*MANUAL, "CHANGELOG.md"])
def test_links_resolve(page):
    assert not [*broken_links(CHECKOUT / page)]


@pytest.mark.parametrize("page", MANUAL)
def test_named_paths_exist(page):
    assert not [*missing_paths(read(page))]


def test_broken_links_and_paths_are_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text("# The `x` op\n[1](#the-x-op) [2](a.md#the-y-op) [3](b.md) [4](https://c)")
    assert [*broken_links(page)] == ["a.md#the-y-op", "b.md"]
    text = "`ops/gla/`, `ops/gone/`, `python scripts/demo.py`, `python gone.py --flag`, `runs/mine` and `tests/gone`"
    assert [*missing_paths(text)] == ["ops/gone/", "gone.py", "tests/gone"]


def test_the_api_reference_is_current():
    is_current = read("docs/api.md") == make_api.render()
    assert is_current, "run `make docs`"


def test_public_names_have_docstrings():
    assert not make_api.undocumented()
