import csv
import gzip
import io
import random
import re

import pytest

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import formats
from tests.cli.data.reading import TEXTS, documents, write

GOOD = 'id,text\n1,"two\nlines"\n\n'


def table(header, texts, **dialect):
    content = io.StringIO()
    rows = [[text if name == "text" else "1,5" for name in header] for text in texts]
    csv.writer(content, **dialect).writerows([header, *rows])
    return content.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("header", [["text"], ["", "text"], ["text", "price, net, in €"]])
def test_every_dialect_reads_like_the_clean_file(tmp_path, separator, header):
    for quoting in [csv.QUOTE_MINIMAL, csv.QUOTE_ALL]:
        content = table(header, TEXTS, delimiter=separator, quoting=quoting)
        assert documents(write(tmp_path / "a.csv", content.encode("utf-8-sig"))) == TEXTS
        assert (
            documents(write(tmp_path / "a.tsv.gz", gzip.compress(content.encode("utf-16"))), "--encoding", "utf-16")
            == TEXTS
        )


def test_random_text_survives(tmp_path):
    generator = random.Random(0)
    for _ in range(30):
        texts = ["".join(generator.choices('é",;\t\n \\', k=generator.randrange(9))) + "x" for _ in range(20)]
        separator = generator.choice(",;\t")
        quoting = csv.QUOTE_ALL if separator == "\t" else csv.QUOTE_MINIMAL
        content = table(["id", "text"], texts, delimiter=separator, quoting=quoting)
        assert documents(write(tmp_path / "a.csv", content)) == texts


@pytest.mark.parametrize(
    "content",
    [
        "\n \n;;\nid;Text \n\n1;a, b\n  \n2;c",
        "sep=;\r\nid;text\r\n1;a, b\r\n2;c\r\n",
        'id, text\n1, "a, b"\n2, c\n',
        "text\na, b\nc\n",
        "id;text\n1;a, b\n\ufeffid;text\n2;c\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert documents(write(tmp_path / "a.csv", content)) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            GOOD + "2,a, b\n",
            "line 5: the header has 2 fields and this row 3; text that holds ',' or a line break needs",
        ),
        (GOOD + "2\n", "line 5: the header has 2 fields and this row 1"),
        (GOOD + '2,"open\n3,b\n', "line 5: a stray quote, or a quote is never closed"),
        (GOOD + '2,"open\n3,"b"\n', "line 5: a stray quote"),
        ("\ntitle;body\na;b\n", "line 2: no column 'text' among ['title', 'body']; pass --text-column, or remove a"),
        ("text,text\na,b\n", "line 1: several columns that could be the text"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(CommandError, match=re.escape(f"a.csv, {message}")):
        documents(write(tmp_path / "a.csv", content))


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "content",
    ['id,text\n1,"Hello\n2,there\n3,you"\n4,all\n', 'text,id\n"Hello,1\n\nyou",2\n', 'text,by\na,"Al\nb,Bo"\n'],
)
def test_rows_that_a_pair_of_quotes_would_join_are_refused(tmp_path, content, separator):
    with pytest.raises(CommandError, match=r"a\.tsv, line 2: ambiguous quotes"):
        documents(write(tmp_path / "a.tsv", content.replace(",", separator)))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('id\ttext\n1\t"a\nb"\n', "a\nb"),
        ('"id"\t"text"\n"1"\t"a\n2\tb"\n', "a\n2\tb"),
        ('id,text\n1,"a\nb, c"\n', "a\nb, c"),
    ],
)
def test_a_field_of_several_lines_is_read_where_there_is_no_doubt(tmp_path, content, text):
    assert documents(write(tmp_path / "a.tsv", content)) == [text]


def test_the_flag_picks_the_column(tmp_path):
    assert documents(write(tmp_path / "a.csv", "text;a, b, c\n1;2\n"), "--text-column", "a, b, c") == ["2"]


def test_a_field_may_be_longer_than_the_csv_module_allows_by_default(tmp_path):
    texts = ["long " * 100_000, "short"]
    assert documents(write(tmp_path / "a.csv", table(["id", "text"], texts))) == texts


def test_the_limit_is_for_one_row_and_not_for_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 100)
    assert documents(write(tmp_path / "a.csv", table(["text"], ["a" * 99] * 5))) == ["a" * 99] * 5
    for row in ["2," + "a" * 99, '2,"' + "a\n" * 99]:
        with pytest.raises(CommandError, match="line 5: the record is longer than the limit of 100 characters"):
            documents(write(tmp_path / "a.csv", GOOD + row))


def test_joined_tables_with_their_columns_in_different_orders_are_refused(tmp_path):
    with pytest.raises(CommandError, match="line 3: the header comes again"):
        documents(write(tmp_path / "a.csv", "id,text\n1,one\ntext,id\ntwo,2\n"))
