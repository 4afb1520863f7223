import codecs
import os

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.text_files import MAX_CORPUS_BYTES, read_documents

TEXT = "Café menu\n\n\tcrêpe: 5 €\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_files_read_like_the_clean_one(tmp_path, encoding, newline):
    file = write(tmp_path / "a.txt", ("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert read_documents([file]) == [TEXT]
    assert read_documents([file], "cp1252") == [TEXT]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_unmarked_encodings_are_never_guessed(tmp_path, encoding):
    file = write(tmp_path / "a.txt", TEXT.encode(encoding))
    with pytest.raises(CommandError, match=f"a.txt.*--encoding .*{encoding}"):
        read_documents([file])
    assert read_documents([file], encoding) == [TEXT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"one\r\ntwo\r\nthr\xe9e", "line 3: byte 0xe9 is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 3: .* not valid UTF-16; the file is damaged"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(CommandError, match=message):
        read_documents([write(tmp_path / "a.txt", content)])


def test_folders_are_read_in_order_and_each_file_once(tmp_path, capsys):
    for name in ["z.md", "b/inner.txt", "a", ".git/index", "b/.hidden"]:
        write(tmp_path / name, name.encode())
    write(tmp_path / "blank.txt", b"")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    assert read_documents([tmp_path, tmp_path / "z.md"]) == ["a", "b/inner.txt", "z.md"]
    assert "Left out 1 empty of 4 files" in capsys.readouterr().err


def test_folders_without_text_are_refused(tmp_path):
    with pytest.raises(CommandError, match="holds no files"):
        read_documents([tmp_path])
    write(tmp_path / "blank.txt", b"\n")
    with pytest.raises(CommandError, match=r"every file in .* is empty"):
        read_documents([tmp_path])


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CommandError, match="neither a regular file nor a folder"):
        read_documents([tmp_path])


def test_the_size_limit_covers_all_files_together(tmp_path):
    for name in "ab":
        os.truncate(write(tmp_path / name, b""), MAX_CORPUS_BYTES // 2 + 1)
    with pytest.raises(CommandError, match="the limit is 250,000,000"):
        read_documents([tmp_path])
