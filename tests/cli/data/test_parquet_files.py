import gzip
import random

import pyarrow
import pyarrow.parquet
import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import formats
from tests.cli.data.reading import TEXTS, corpus, documents, write


def save(file, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.dictionary("int32", "string")])
def test_every_kind_of_string_reads_alike_gzipped_or_not(tmp_path, kind):
    columns = {"id": range(len(TEXTS)), "body": pyarrow.array(TEXTS, kind)}
    file = save(tmp_path / "a.parquet.gzip", columns, row_group_size=3, compression="gzip")
    zipped = write(tmp_path / "a.parquet.gz", gzip.compress(file.read_bytes()))
    as_pandas_names_it = write(tmp_path / "b.parquet.gz", file.read_bytes())
    assert documents(file, zipped, as_pandas_names_it, "--text-column", "body") == TEXTS * 3


def test_nulls_are_counted_as_blank(tmp_path, capsys):
    assert documents(save(tmp_path / "a.parquet", {"text": ["a", None, "", "b"]})) == ["a", "b"]
    assert "Blank records left out: 2, the first being record 2 of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"body": ["a"]}, r", row 1: no column 'text' among \['body'\].*--text-column"),
        ({"text": [None, None, 3]}, ", row 3: 'text' holds 3, not text"),
        ({"text": [b"a"]}, ", row 1: 'text' holds b'a', not text"),
        ({"text": pyarrow.array([b"a", b"b", b"c", b"\xe9"]).view("string")}, ", row 4 .*can't decode byte 0xe9"),
        ({"text": ["a", "a" * 101]}, ", row 2: the record is longer than the limit of 100"),
    ],
)
def test_a_broken_row_is_named(tmp_path, monkeypatch, columns, message):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(CommandError, match=f"a.parquet{message}"):
        documents(save(tmp_path / "a.parquet", columns, row_group_size=2))


def test_a_damaged_file_is_refused(tmp_path):
    options = {"row_group_size": 1, "compression": "none", "write_page_checksum": True, "write_statistics": False}
    content = save(tmp_path / "a.parquet", {"text": ["first", "second"]}, **options).read_bytes()
    for damaged in [content[:-9], b"", gzip.compress(content)[:-9]]:
        with pytest.raises(CommandError, match=r"a\.parquet, row 1 or soon after: cannot be read \(Parquet"):
            documents(write(tmp_path / "a.parquet", damaged))
    with pytest.raises(CommandError, match="row 2 or soon after: cannot be read"):
        documents(write(tmp_path / "a.parquet", content.replace(b"second", b"sekond")))


def test_a_large_row_group_is_not_loaded_whole(tmp_path):
    generator = random.Random(0)
    texts = [generator.randbytes(500).hex() for _ in range(40_000)]
    file = save(tmp_path / "a.parquet", {"text": texts}, compression="none")
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in corpus(file).read("Reading").pieces]
    assert len(held) == len(texts)
    assert max(held) < file.stat().st_size / 4
