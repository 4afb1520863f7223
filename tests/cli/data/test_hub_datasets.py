"""The real `datasets` library against a local server. It reads HF_ENDPOINT on import, so it runs in a new process."""

import gzip
import json
import os
import re
import subprocess
import threading
from http.server import ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from tests.cli.data.local_hub import HubHandler
from tests.cli.data.reading import TEXTS, write
from tests.cli.support import CHECKOUT, python_command

CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/train.jsonl}, {split: test, path: en/test.jsonl}]
- config_name: fr
  data_files: fr/*.jsonl
---
"""
# For each data set, what its card says of its one configuration.
OPTIONS = {
    "nested-chats": "field: data",
    "filtered": 'filters: [[id, "==", 2]]',
    "typed": "features: [{name: text, dtype: string}]",
    "typed-lines": "features: [{name: text, dtype: string}]",
    "forgiving": "on_bad_files: skip",
    "headless": "names: [id, text], quoting: 3",
    "titled": "skiprows: 1",
    "titled-commas": "skiprows: 1",
    "typed-commas": "skiprows: 1, features: [{name: text, dtype: string}]",
    "typed-table": "features: [{name: text, dtype: string}]",
    "tabs": 'sep: "\\t"',
    "nested": "field: rows",
    "by-line": "sample_by: line",
    "by-line-zstd": "sample_by: line",
    "western": "encoding: cp1252",
    "western-commas": "encoding: cp1252",
    "typed-dates": "features: [{name: text, dtype: string}]",
}
FILES = {
    "commas/train.csv": "text\nHello, world\nNA\nnull\n",
    "excel/train.csv": "\ufeffid;text\r\n1;a, b\r\n",
    "quotes/train.tsv": 'id\ttext\n1\t"a\n2\tb"\n',
    "dates/train.jsonl": '{"text": "2020-01-01"}',
    "book/train.txt": "one\n\ntwo\n",
    "zstd/train.jsonl.zst": pyarrow.compress(b'{"text": "packed"}', "zstd", asbytes=True),
    "typed-lines/a.jsonl": '{"text": 7}',
    "forgiving/a.parquet": "not Parquet at all",
    "strict/a.parquet": "not Parquet at all",
    "headless/a.tsv": '1\t"a\n2\tb"\n',
    "titled/a.csv": "A title\nid,text\n1,NA\n2,007\n",
    "titled-commas/a.csv": "A title\ntext\nHello, world\n",
    "typed-commas/a.csv": "A title\ntext\nHello, world\n",
    "typed-table/a.csv": "text\nHello, world\n",
    "tabs/a.csv": 'id\ttext\n1\t"a\n2\tb"\n',
    "nested/a.json": '{"rows": [{"text": "inside"}]}',
    "by-line/a.txt": "one\ntwo\n",
    "by-line-zstd/a.txt.zst": pyarrow.compress(b"one\ntwo\n", "zstd", asbytes=True),
    "western/a.csv": "text\ncafé\n".encode("cp1252"),
    "western-commas/a.csv": "text\nOui, café\n".encode("cp1252"),
    "typed-dates/a.jsonl.zst": pyarrow.compress(b'{"text": "2020-01-01"}', "zstd", asbytes=True),
    "unmarked/a.csv": "text\ncafé\n".encode("cp1252"),
}
READER = """
import itertools, json, sys, threading
import datasets, fsspec
from fla_layers.cli.console import CommandError
from tests.cli.data.reading import corpus, join

datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second host
results = {"other threads": []}

def watched_read(file, *length, read=fsspec.spec.AbstractBufferedFile.read):
    if file.path.endswith(".parquet") and threading.current_thread() is not threading.main_thread():
        results["other threads"].append(file.path.split("/")[2].partition("@")[0])
    return read(file, *length)

fsspec.spec.AbstractBufferedFile.read = watched_read
for arguments in sys.argv[1:]:
    try:
        source = corpus(*arguments.split())
        source.check()
        pieces, records = source.read("Reading")
        results[arguments] = list(records) or join(itertools.islice(pieces, 20))
    except CommandError as error:
        results[arguments] = str(error)
print(json.dumps(results))
"""
TRAINER = """
import sys
import datasets
from fla_layers.cli.data import windows
from fla_layers.cli.main import main
from tests.cli.support import QUICK

datasets.config.USE_PARQUET_EXPORT = False
windows.MAX_HELD_OUT_TOKENS = 20
assert main(["train", "--data", "me/shards", "--output-dir", sys.argv[1], *QUICK]) == 0
assert main(["train", "--output-dir", sys.argv[1], "--resume", "--max-steps", "3"]) == 0
assert main(["evaluate", "--data", "me/shards", "--model", sys.argv[1], "--max-bytes", "100"]) == 0
"""
CHAT = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "b"}]
DOCUMENTS = {
    "me/lines": TEXTS,
    "me/table --text-column content": ["NA", "007", "null"],
    "me/numbers": ["007", "1.50"],
    "me/parts": ["one", "two", "three"],
    "me/parts --split test": ["four"],
    "me/filtered": ["kept"],
    "me/commas": ["Hello, world", "NA", "null"],
    "me/excel": ["a, b"],
    "me/dates": ["2020-01-01"],
    "me/book": ["one\n\ntwo\n"],
    "me/zstd": ["packed"],
    "me/typed": ["7"],
    "me/typed-lines": ["7"],
    "me/forgiving": ["sound"],
    "me/headless": ['"a', 'b"'],
    "me/titled": ["NA", "007"],
    "me/typed-table": ["Hello, world"],
    "me/nested": ["inside"],
    "me/by-line": ["one", "two"],
    "me/by-line-zstd": ["one", "two"],
    "me/western": ["café"],
    "me/western-commas": ["Oui, café"],
    "me/typed-dates": ["2020-01-01"],
    "me/unmarked --encoding cp1252": ["café"],
    "me/languages --dataset-config fr": ["bonjour"],
    "me/languages --dataset-config en --split test": ["goodbye"],
    "me/ids": [["me/ids/a.parquet, row 1", [1, 2], [-100, 3]]],
    "me/chats": [["me/chats/a.jsonl, line 1", CHAT, None, [1]]],
    "me/nested-chats": [["me/nested-chats, row 1", CHAT, None, [1]]],
    "me/shards": [f"row {row}" for row in range(20)],
}
REFUSALS = {
    "me/typo": "me/typo is not here, and cannot be loaded from the Hub: .*doesn't exist",
    "me/table": r"no column 'text' among \['id', 'content'\].*--text-column",
    "me/table --text-column id": "me/table/a.parquet, row 1: 'id' holds 1, not text",
    "me/languages": r"\['en', 'fr'\]; choose one with --dataset-config$",
    "me/languages --dataset-config de": r"'de' not found.*--dataset-config$",
    "me/languages --dataset-config en --split dev": r"no split 'dev' among \['train', 'test'\].*--split",
    "me/broken": "me/broken/b.jsonl, line 1: not valid JSON",
    "me/uneven": "me/uneven/b.parquet, row 1: no column 'text' among",
    "me/blank": "every file in me/blank is empty",
    "me/quotes": "me/quotes/train.tsv, line 2: ambiguous quotes",
    "me/strict": "me/strict/a.parquet, row 1 or soon after: cannot be read .Parquet",
    "me/tabs": "me/tabs/a.csv, line 2: ambiguous quotes",
    "me/typed-commas": "me/typed-commas, row 1: more fields than the header has",
    "me/titled-commas": "me/titled-commas, row 1: more fields than the header has",
}


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def publish(root):
    write(root / "lines/train.json.gz", gzip.compress(lines("", *TEXTS, None).encode()))
    write(root / "numbers/train.csv", "Text\n007\n1.50\n")
    write(root / "languages/README.md", CARD)
    for name, text in {"en/train": "hello", "en/test": "goodbye", "fr/a": "bonjour"}.items():
        write(root / f"languages/{name}.jsonl", lines(text))
    write(root / "broken/a.jsonl", lines("fine"))
    write(root / "broken/b.jsonl", '{"text": "cut')
    write(root / "blank/a.jsonl", lines(" "))
    write(root / "chats/a.jsonl", json.dumps({"messages": CHAT}))
    write(root / "nested-chats/a.json", json.dumps({"data": [{"messages": CHAT}]}))
    tables = {"table/a": {"id": [1, 2, 3], "content": ["NA", "007", "null"]}}
    for name, content in FILES.items():
        write(root / name, content)
    for name, options in OPTIONS.items():
        write(root / name / "README.md", f"---\nconfigs:\n- {{config_name: default, {options}}}\n---\n")
    tables |= {"typed/a": {"text": [7]}, "forgiving/b": {"text": ["sound"]}}
    tables["ids/a"] = {"input_ids": [[1, 2]], "labels": [[0, 3]]}
    tables["filtered/a"] = {"id": [1, 2], "text": ["dropped", "kept"]}
    tables |= {"uneven/a": {"text": ["fine"]}, "uneven/b": {"content": ["lost"]}}
    for name, texts in {"train-0": ["one", "two"], "train-1": ["three"], "test-0": ["four"]}.items():
        tables[f"parts/{name}"] = {"text": texts}
    tables |= {f"shards/{name}": {"text": ["", *(f"row {row}" for row in range(999))]} for name in ["first", "last"]}
    for name, columns in tables.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), write(root / f"{name}.parquet", b""), row_group_size=100)


def run_against_the_hub(folder, *arguments, **variables):
    """The finished Python process, and the names of the files that it fetched."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.fetched = folder / "hub", []
        publish(server.root / "me")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        command = python_command(*arguments)
        process = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert process.returncode == 0, process.stderr
    return process, server.fetched


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """One process reads every case, and spares itself the import of torch."""
    return run_against_the_hub(tmp_path_factory.mktemp("hub"), "-c", READER, *REFUSALS, *DOCUMENTS, USE_TORCH="0")


@pytest.mark.parametrize("arguments", DOCUMENTS)
def test_a_data_set_streams_its_text(hub, arguments):
    assert json.loads(hub[0].stdout)[arguments] == DOCUMENTS[arguments]


@pytest.mark.parametrize("arguments", REFUSALS)
def test_a_refusal_names_the_cause(hub, arguments):
    assert re.search(REFUSALS[arguments], json.loads(hub[0].stdout)[arguments])


def test_an_abandoned_stream_fetches_no_further_file(hub):
    assert "first.parquet" in hub[1]
    assert "last.parquet" not in hub[1]


def test_no_thread_could_outlive_an_abandoned_stream(hub):
    assert json.loads(hub[0].stdout)["other threads"] == []


def test_blank_rows_are_reported_whether_or_not_the_stream_is_finished(hub):
    assert "Blank records left out: 2, the first being record 1 of me/lines" in hub[0].stderr
    assert "Blank records left out: 1, the first being record 1 of me/shards" in hub[0].stderr


def test_training_streams_only_what_it_needs_and_evaluating_too(tmp_path):
    process, fetched = run_against_the_hub(tmp_path, "-c", TRAINER, tmp_path / "model")
    # Two steps of four sequences of 48 tokens, and 20 to hold out.
    assert "384 tokens to train on" in process.stderr and "; 20 held out" in process.stderr
    assert "Resuming from" in process.stderr
    assert json.loads(process.stdout)["bytes"] == 100
    assert "first.parquet" in fetched and "last.parquet" not in fetched
