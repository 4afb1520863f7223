import codecs
import gzip

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import text_files
from fla_layers.cli.data.text_files import read_text
from tests.cli.data.reading import documents, write

TEXT = "Café menu\n\n\tcrêpe: 5 €\n"


@pytest.fixture(params=[1, 3, text_files.CHUNK_BYTES], autouse=True)
def chunk_bytes(request, monkeypatch):
    """Small chunks cut every character and line end in two."""
    monkeypatch.setattr(text_files, "CHUNK_BYTES", request.param)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_files_read_like_the_clean_one(tmp_path, encoding):
    text = f"\n \n  {TEXT}🦊\ufeff"
    for newline in ["\n", "\r\n", "\r"]:
        content = ("\ufeff" + text.replace("\n", newline)).encode(encoding)
        assert read_text(write(tmp_path / "a.txt", content), "cp1252") == text
        assert documents(tmp_path / "a.txt", write(tmp_path / "a.txt.gz", gzip.compress(content))) == [text, text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_unmarked_encodings_are_never_guessed(tmp_path, encoding):
    file = write(tmp_path / "a.txt", TEXT.encode(encoding))
    with pytest.raises(CommandError, match=f"a.txt, line 1.*--encoding .*{encoding}"):
        documents(file)
    assert documents(file, "--encoding", encoding) == [TEXT]


def test_an_unmarked_byte_order_is_never_guessed(tmp_path):
    with pytest.raises(CommandError, match="pass --encoding utf-16-le or utf-16-be"):
        read_text(write(tmp_path / "a.txt", TEXT.encode("utf-16-le")), "utf-16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"\x89PNG\0\0\0\rIHDR", "binary|not valid UTF-8"),
        (b"one\ntwo\0", "line 2: a NUL byte"),
        (b"one\r\ntwo\r\xe9e", "line 3: byte 0xe9 is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 3: .* not valid UTF-16-LE; the file is damaged"),
    ],
)
@pytest.mark.parametrize("read", [read_text, documents])
def test_unusable_files_are_refused_with_the_cause(tmp_path, read, content, message):
    with pytest.raises(CommandError, match=message):
        read(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize(
    ("damage", "line"),
    [
        (lambda content: content[:-15], 3),
        (lambda content: content[:-8] + bytes(8), 4),
        (lambda content: content[:5], 1),
    ],
)
def test_a_damaged_gzip_file_is_refused_at_its_line(tmp_path, damage, line):
    file = write(tmp_path / "a.txt.gz", damage(gzip.compress(TEXT.encode(), compresslevel=0)))
    with pytest.raises(CommandError, match=f"a.txt.gz, line {line}: the gzip file is cut short or damaged"):
        documents(file)
