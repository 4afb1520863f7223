import bz2
import codecs
import gzip
import lzma
import random

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import text_files
from fla_layers.cli.data.text_files import read_text
from tests.cli.data.reading import documents, write

TEXT = "Café menu\n\n\tcrêpe: 5 €\n"


@pytest.fixture(params=[1, 3, text_files.CHUNK_CHARACTERS], autouse=True)
def chunk_characters(request, monkeypatch):
    """Small chunks cut every character and line end in two."""
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", request.param)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_files_read_like_the_clean_one(tmp_path, encoding):
    text = f"\n \n  {TEXT}🦊\ufeff"
    for newline in ["\n", "\r\n", "\r"]:
        content = ("\ufeff" + text.replace("\n", newline)).encode(encoding)
        files = write(tmp_path / "a.txt", content), write(tmp_path / "a.txt.gz", gzip.compress(content))
        for name in {encoding, encoding[:6], "UTF-8", "cp1252"}:
            assert read_text(files[0], name) == text
            assert documents(*files, "--encoding", name) == [text, text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
@pytest.mark.parametrize("name", ["b.txt", "b.csv"])
def test_one_odd_file_among_utf_8_ones_garbles_nothing(tmp_path, encoding, name):
    write(tmp_path / "a.txt", TEXT.encode(encoding))
    file = write(tmp_path / name, "text\ncafé\n")
    advice = "--encoding covers every file, so if they differ, convert the odd ones to UTF-8"
    with pytest.raises(CommandError, match=f"a.txt, line 1: .*{advice}"):
        documents(tmp_path)
    with pytest.raises(CommandError, match=f"{name} is UTF-8, which {encoding} would garble; {advice}"):
        documents(tmp_path, "--encoding", encoding)
    with pytest.raises(CommandError, match=f"{name} is UTF-8"):
        read_text(file, encoding)


def test_ascii_is_refused_only_under_an_encoding_that_would_change_it(tmp_path):
    file = write(tmp_path / "a.txt", "even")
    assert documents(file, "--encoding", "cp1252") == ["even"]
    with pytest.raises(CommandError, match="is UTF-8, which utf-16-le would garble"):
        documents(file, "--encoding", "utf-16-le")


def test_a_cut_utf_16_file_is_refused(tmp_path):
    with pytest.raises(CommandError, match=r"a\.txt, line .*truncated.*cut short"):
        read_text(write(tmp_path / "a.txt", TEXT.encode("utf-16")[:-1]), "utf-16")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_unmarked_encodings_are_never_guessed(tmp_path, encoding):
    file = write(tmp_path / "a.txt", TEXT.encode(encoding))
    with pytest.raises(CommandError, match=f"a.txt, line 1.*--encoding .*{encoding}"):
        documents(file)
    assert documents(file, "--encoding", encoding) == [TEXT]


def test_an_unmarked_byte_order_is_never_guessed(tmp_path):
    with pytest.raises(CommandError, match=r"does not start with BOM.*--encoding"):
        read_text(write(tmp_path / "a.txt", TEXT.encode("utf-16-le")), "utf-16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"\x89PNG\0\0\0\rIHDR", "binary|not valid UTF-8"),
        (b"one\ntwo\0", "line 2: byte 0x00 .*binary"),
        (b"one\r\ntwo\r\xe9e", "line 3: byte 0xe9 is not valid UTF-8"),
    ],
)
@pytest.mark.parametrize("read", [read_text, documents])
def test_unusable_files_are_refused_with_the_cause(tmp_path, read, content, message):
    with pytest.raises(CommandError, match=message):
        read(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize("damage", [lambda content: content[:-15], lambda content: content[:-8] + bytes(8)])
def test_a_damaged_gzip_file_is_refused_near_its_line(tmp_path, damage):
    file = write(tmp_path / "a.jsonl.gz", damage(gzip.compress(b'"%b"\n' % (b"a" * 2000) * 1000, compresslevel=0)))
    with pytest.raises(CommandError, match=r"a\.jsonl\.gz, line (9\d\d|1000) or soon after: .*cut short, damaged"):
        documents(file)


@pytest.mark.parametrize("content", [b"\xe9\n" + TEXT.encode(), TEXT.encode()[:-2]], ids=["stray byte", "cut short"])
def test_utf_8_with_a_fault_is_not_garbled_either(tmp_path, content):
    with pytest.raises(CommandError, match="is UTF-8, which latin-1 would garble"):
        documents(write(tmp_path / "a.txt", TEXT.encode() + content), "--encoding", "latin-1")


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "euc_jp", "utf-16-le"])
def test_bytes_that_are_utf_8_by_chance_do_not_count(tmp_path, encoding):
    text = "日本の学生は、山の中で一人で本を見る。\n"
    assert documents(write(tmp_path / "a.txt", text.encode(encoding)), "--encoding", encoding) == [text]


@pytest.mark.parametrize(("ending", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress)])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tmp_path, ending, compress):
    later = compress(random.Random(0).randbytes(200_000).hex().encode())
    with pytest.raises(CommandError, match="more follows the end"):
        documents(write(tmp_path / f"a.txt.{ending}", compress(b"first") + b"??" + later[2:]))
