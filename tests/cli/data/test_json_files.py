import gzip
import json
import random
import re

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import formats, text_files
from tests.cli.data.reading import TEXTS, corpus, documents, write

RECORDS = [{"id": index, "meta": {"text": [1.5e-7, None, True]}, "text": text} for index, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
GOOD = '{"text": "fine"}\n\n'
LAYOUTS = {
    "lines": "\n".join(LINES),
    "blank lines and CRLF": "\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES),
    "files joined without a line end": LINES[0] + "\n" + "".join(LINES[1:]),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented records": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings": json.dumps(TEXTS),
}


@pytest.fixture(params=[1, text_files.CHUNK_CHARACTERS], autouse=True)
def chunk_characters(request, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_alike_under_every_name(tmp_path, layout):
    content = LAYOUTS[layout]
    assert documents(write(tmp_path / "a.json", content)) == TEXTS
    assert documents(write(tmp_path / "A.JSONL", content.encode("utf-16")), "--encoding", "utf-16") == TEXTS
    assert documents(write(tmp_path / "c4-train.00000-of-01024.json.gz", gzip.compress(content.encode()))) == TEXTS
    assert documents(write(tmp_path / "a.jsonl-00001-of-00002", content)) == TEXTS


def test_a_chunk_may_end_inside_any_token(tmp_path, monkeypatch):
    generator = random.Random(0)
    for size in range(1, 60):
        monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", size)
        texts = ["x" + "".join(generator.choices('🦊é\ufeff"\\\n]},', k=generator.randrange(9))) for _ in range(20)]
        values = [-1.25e-30, False, None, 10**40, [], {}]
        content = json.dumps([{"other": generator.choice(values), "text": text} for text in texts])
        assert documents(write(tmp_path / "a.json", content)) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '{"text": "cut\n' + GOOD, "line 3: not valid JSON (Invalid control character"),
        (GOOD + '{"text": "cut', "line 3: not valid JSON (Incomplete string"),
        (GOOD + '{"text": "a"\n' + GOOD, "line 3: not valid JSON (Unexpected symbol '{'"),
        (GOOD + "{'text': 'a'}\n" + GOOD, "line 3: not valid JSON (Unexpected symbol"),
        (GOOD + '{"body": "a"}', "line 3: no column 'text' among ['body']"),
        (GOOD + '{"text": "a", "text": "b"}', "line 3: several columns that could be the text, ['text', 'text']"),
        (GOOD + '{"text": 7}', "line 3: 'text' holds 7, not text"),
        (GOOD + '{"text": ["a"]}', "line 3: 'text' holds ['a'], not text"),
        (GOOD + '{"text": "a\\ud83e"}', "line 3: the text holds '\\ud83e', half of a surrogate pair"),
        (GOOD + "17", "line 3: a record must be an object or a string"),
        ('[\n"a",\n"b"', "line 3: record 3: not valid JSON (Incomplete JSON content"),
        ('[\n"a"\n"b"]', "line 3: record 2: not valid JSON (Unexpected symbol"),
        ('[\n"a",\n', "line 2: record 2: not valid JSON (Incomplete JSON content"),
        ('[{"text": "a"}{"text": "b"}]', "line 1: record 2: not valid JSON (Unexpected symbol '{'"),
        ('["a", "b\\ud83ec"]', "line 1: record 2: the text holds '\\ud83e', half of a surrogate pair"),
        ('[\n {\n  "text": "a",\n  "text": "b"\n }\n]', "line 2: record 1: several columns that could be the text"),
        (GOOD + "]", "line 3: not valid JSON (Unexpected symbol ']'"),
        ('["id", "a"] ["id", "b"]', "line 1: record 3: not valid JSON (Additional data found); a JSON file must hold"),
        (GOOD + '["id", "b"]', "line 3: a record must be an object or a string"),
        ('{"text": {"0": "a"}}', "line 1: 'text' holds {'0': 'a'}, not text; a JSON file must hold one array"),
        ('{"title": "a", "body": "b"}', "line 1: no column 'text' among ['title', 'body']; name the one with"),
        ('{"Text": "a", "TEXT": "b"}', "line 1: several columns that could be the text, ['Text', 'TEXT']; pass"),
        ('{"conversations": [{"text": "b"}]}', "line 1: no column 'text' among ['conversations']; a chat is read"),
    ],
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(CommandError, match=re.escape(f"a.jsonl, {message}")):
        documents(write(tmp_path / "a.jsonl", content))


def test_records_inside_an_object_are_refused(tmp_path):
    with pytest.raises(CommandError, match=r"line 1: no column 'text' among \['data'\].*not nested in an object"):
        documents(write(tmp_path / "a.json", '{"data": [{"text": "a"}]}'))


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "[1,]"])
def test_an_array_must_be_strict_json(tmp_path, value):
    with pytest.raises(CommandError, match=r"line 1: record 2: not valid JSON .*no NaN or trailing comma"):
        documents(write(tmp_path / "a.json", f'["a", {{"text": "b", "score": {value}}}]'))


def test_json_lines_may_hold_nan(tmp_path):
    assert documents(write(tmp_path / "a.jsonl", '{"text": "a", "score": NaN}')) == ["a"]


@pytest.mark.parametrize(("start", "cause"), [("", "not valid JSON"), ('{"a": ', "recursion depth|not valid JSON")])
def test_endless_nesting_is_refused(tmp_path, start, cause):
    with pytest.raises(CommandError, match=f"line 1.*({cause})"):
        documents(write(tmp_path / "a.json", start + "[" * 1100))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_abandoned_array_prints_no_traceback(tmp_path):
    pieces = corpus(write(tmp_path / "a.json", '["a", "b"]')).read("Reading").pieces
    assert next(pieces) == ("a", True)
    del pieces


def test_the_flag_picks_the_field(tmp_path):
    file = write(tmp_path / "a.jsonl", '{"text": "a", "Body": "b", "body": "c"}')
    assert documents(file, "--text-column", "body") == ["c"]


def test_the_limit_is_for_one_record_and_not_for_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 100)
    assert documents(write(tmp_path / "a.json", json.dumps(["a" * 90] * 5, indent=1))) == ["a" * 90] * 5
    with pytest.raises(CommandError, match="line 2: record 1: the record is longer than the limit of 100"):
        documents(write(tmp_path / "a.json", '[\n"' + "a" * 200))
    for record in [json.dumps("a" * 99), '"' + "a" * 200]:
        with pytest.raises(CommandError, match="line 3: the record is longer than the limit of 100 characters"):
            documents(write(tmp_path / "a.json", GOOD + record))
