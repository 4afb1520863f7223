import bz2
import gzip
import json
import lzma
import os
import sys
import tracemalloc
from functools import partial

import pyarrow
import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import corpus as corpus_module
from fla_layers.cli.data.corpus import PIECE_CHARACTERS
from tests.cli.data.reading import corpus, documents, join, write
from tests.cli.support import CHECKOUT, run_python

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress} | {
    ending: partial(pyarrow.compress, codec=codec, asbytes=True) for ending, codec in [("zst", "zstd"), ("lz4", "lz4")]
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_folders_are_read_in_order_and_each_file_once(tmp_path, capsys):
    for name in ["z.md", "b/inner.txt", "a", "README.md", ".git/index", "b/.hidden"]:
        write(tmp_path / name, name)
    write(tmp_path / "blank.txt", b"")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    assert documents(".", "z.md") == ["README.md", "a", "b/inner.txt", "z.md"]
    assert "Empty files left out: 1, the first being blank.txt" in capsys.readouterr().err


def test_globs_are_expanded_unless_a_file_has_that_name(tmp_path):
    for name in ["d/2.txt", "d/1.txt", "d/deep/3.txt", "d/4.md", "d/[1].txt"]:
        write(tmp_path / name, name)
    assert documents("d/?.txt") == ["d/1.txt", "d/2.txt"]
    assert documents("d/**/[23].txt") == ["d/2.txt", "d/deep/3.txt"]
    assert documents("d/[1].txt") == ["d/[1].txt"]


@pytest.mark.parametrize("name", ["d", "d/*"])
def test_strays_beside_shards_are_left_out_and_named(tmp_path, capsys, name):
    for stray in ["README.md", "LICENSE", "_SUCCESS", "dataset_infos.json", "logo.png"]:
        write(tmp_path / "d" / stray, "{}")
    write(tmp_path / "d/part.jsonl", '{"text": "a"}')
    assert documents(name) == ["a"]
    assert f"Left out of {name}, as not data: d/LICENSE, d/README.md, d/_SUCCESS and 2 more" in capsys.readouterr().err


def test_a_mixture_of_formats_is_reported(tmp_path, capsys):
    for name in ["a.jsonl", "b.jsonl", "c.txt"]:
        write(tmp_path / name, '"a"')
    assert documents(".") == ["a", "a", '"a"']
    assert capsys.readouterr().err == "Reading files of several formats (2 json, 1 text), among them c.txt\n"


@pytest.mark.parametrize("content", ['{"text": "a"}', '{"body": "a"}\n{"body": "b"}', '[\n {\n  "text": "a"\n }\n]'])
def test_records_that_are_named_as_plain_text_are_reported(tmp_path, capsys, content):
    assert documents(write(tmp_path / "shard", content).name) == [content]
    assert "as plain text, for want of the ending .jsonl: 1, the first being shard" in capsys.readouterr().err


@pytest.mark.parametrize("text", ['{"a": 1} is an object.\n', '{\n "cells": []\n}\n', "{a}\n"])
def test_text_may_start_with_a_brace(tmp_path, text):
    assert documents(write(tmp_path / "a.txt", text)) == [text]


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_every_frame_of_a_compressed_shard_is_read_and_a_cut_one_refused(tmp_path, ending):
    content = b"".join(COMPRESSORS[ending](b'{"text": "%d"}\n' % number) for number in range(3))
    for name in [f"a.jsonl.{ending}", f"a.jsonl.{ending.upper()}-00001-of-00002"]:
        assert documents(write(tmp_path / name, content)) == ["0", "1", "2"]
    with pytest.raises(CommandError, match=f"a.jsonl.{ending}, line .*cut short"):
        documents(write(tmp_path / f"a.jsonl.{ending}", content[:-3]))


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_a_file_that_is_not_packed_as_its_name_says_is_refused(tmp_path, ending):
    content = b'{"text": "a"}\n'
    with pytest.raises(CommandError, match=r"a\.txt, line 1: .*compressed under a plain name"):
        documents(write(tmp_path / "a.txt", COMPRESSORS[ending](content)))
    with pytest.raises(CommandError, match=f"a.jsonl.{ending}, line 1 .*not what its name"):
        documents(write(tmp_path / f"a.jsonl.{ending}", content))


def test_blank_records_are_reported_once_and_every_pass_is_the_same(tmp_path, capsys):
    write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": " \\n"}\n{"text": null}\n{"text": "b"}')
    source = corpus("a.jsonl")
    source.check()
    assert next(source.read("Abandoned").pieces) == ("a", True)
    assert join(source.read("Once").pieces) == join(source.read("Twice").pieces) == ["a", "b"]
    assert capsys.readouterr().err == "Blank records left out: 2, the first being record 2 of a.jsonl\n"


def test_check_reaches_the_end_of_the_last_file(tmp_path):
    write(tmp_path / "a.txt", "fine")
    write(tmp_path / "b.jsonl", '{"text": "fine"}\n' * 9999 + "{")
    source = corpus(".")
    with pytest.raises(CommandError, match=r"b\.jsonl, line 10000"):
        source.check()


@pytest.mark.parametrize("length", [PIECE_CHARACTERS - 1, PIECE_CHARACTERS, 2 * PIECE_CHARACTERS + 1])
def test_long_documents_come_in_pieces_and_lose_nothing(tmp_path, length):
    texts = [" " * (length - 1) + "é", "🦊" + "\n" * (length - 1)]
    files = [write(tmp_path / f"{index}.txt", text) for index, text in enumerate(texts)]
    assert documents(*files, write(tmp_path / "a.json", json.dumps(texts))) == texts * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing does not exist"),
        ("d/typo", "d/typo does not exist"),
        ("./e/typo", "e/typo does not exist"),
        ("e/train.jsonl.gz", "e/train.jsonl.gz does not exist"),
        ("d/*.csv", r"d/\*.csv holds no files"),
        ("bare", "bare holds no files"),
        ("blank", "every file in blank is empty"),
        ("d/a.txt blank/a.csv", "a.csv is empty"),
        ("pipe", "no regular file.*save a pipe to a file"),
        ("d", r"d/b.zip: .zip files cannot be read; unpack it.*leave it out of --data"),
        ("a.XLSX", r"\.xlsx files cannot be read; .*save it as text, CSV"),
        ("a.tar.gz", r"\.tar files cannot be read; unpack it"),
        ("d/a.txt --text-column body", "--text-column is given, but"),
        ("d/a.txt --split test", "--split are for a data set on the Hub"),
        ("d/a.txt owner/name", "owner/name does not exist here; if it is a Hub id, it must be the only --data"),
    ],
)
def test_unusable_data_is_refused_with_the_cause(tmp_path, arguments, message):
    for name in ["d/a.txt", "d/b.zip", "a.XLSX", "a.tar.gz"]:
        write(tmp_path / name, "text")
    write(tmp_path / "blank/a.csv", "text\n")
    (tmp_path / "bare").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CommandError, match=message):
        documents(*arguments.split())


@pytest.mark.parametrize(
    ("arguments", "library"),
    [
        ("owner/name", "datasets"),
        ("d/name --split train", "datasets"),
        ("d/a.parquet", "pyarrow"),
        ("d/a.zst", "pyarrow"),
    ],
)
def test_a_missing_library_is_named_with_the_way_to_install_it(tmp_path, monkeypatch, arguments, library):
    write(tmp_path / "d/a.parquet", b"")
    write(tmp_path / "d/a.zst", b"")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(CommandError, match=rf"needs {library}; in your clone .* pip install '\.\[data\]'"):
        documents(*arguments.split())


def test_plain_files_need_no_optional_library(tmp_path, monkeypatch):
    for library in ["datasets", "pyarrow", "ijson"]:
        monkeypatch.setitem(sys.modules, library, None)
    for name, content in {"a.txt": "a", "b.jsonl": '"b"', "train.csv": "text\nc", "test.csv": "text\nd"}.items():
        write(tmp_path / name, content)
    assert documents(".") == ["a", "b", "c"]


def test_no_data_means_docstrings(monkeypatch):
    texts = ["long " * PIECE_CHARACTERS, "short"]
    monkeypatch.setattr(corpus_module, "read_docstrings", lambda: texts)
    assert documents() == texts


def test_importing_the_readers_loads_no_large_library():
    loaded = run_python(
        "-c", "import sys, fla_layers.cli.data.corpus; print(*sys.modules)", cwd=CHECKOUT
    ).stdout.split()
    assert "fla_layers.cli.data.hub" in loaded
    assert {"torch", "transformers", "datasets", "pyarrow", "ijson"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("name", "start", "record", "end"),
    [
        ("a.txt", "", "{} ", ""),
        ("a.jsonl.gz", "", '{{"text": "{}"}}\n', ""),
        ("a.jsonl.zst", "", '{{"text": "{}"}}\n', ""),
        ("a.json", "[", '{{"text": "{}"}},', '"last"]'),
        ("a.csv", "id,text\n", '1,"{}"\n', ""),
    ],
)
def test_memory_stays_far_below_the_size_of_the_file(tmp_path, name, start, record, end):
    content = (start + record.format("word " * 400) * 5000 + end).encode()
    source = corpus(write(tmp_path / name, COMPRESSORS.get(name.split(".")[-1], bytes)(content)))
    tracemalloc.start()
    try:
        characters = sum(len(piece.text) for piece in source.read("Reading").pieces)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert characters >= 10_000_000
    assert peak < 1_000_000
