"""Records of ids and chats, from their files to batches."""

import json
import random
import re
from hashlib import sha256
from itertools import pairwise

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import token_file
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.data.token_file import TokenFile
from fla_layers.cli.data.tokenized import write_tokens
from fla_layers.cli.data.windows import OrderedSamples, Packer, ShuffledSamples, all_windows, split_into_windows
from tests.cli.data.chat_templates import chat, chat_tokenizer
from tests.cli.data.reading import corpus, documents, write

START, END = 90_000, 90_001
GOOD = {"input_ids": [1, 2]}
BYTES = byte_tokenizer()


def lines(folder, records, name="a.jsonl"):
    return write(folder / name, "".join(json.dumps(record) + "\n" for record in records))


def records_of(*arguments):
    return [record[1:] for record in corpus(*arguments).read("Reading").records]


def tokens_of(file, tokenizer=BYTES, **options):
    return write_tokens(
        file.with_name("tokens"), corpus(file), tokenizer, **{"vocab_size": 300, "length": 16} | options
    )


def rows_of(windows):
    """For each sequence, the inputs and targets of each of its documents."""
    rows = []
    for index in range(len(windows)):
        batch = {name: x.flatten().tolist() for name, x in Packer(START, END)([windows.read(index)]).items()}
        bounds = pairwise(batch.get("cu_seqlens", [0, len(batch["input_ids"])]))
        rows.append([(batch["input_ids"][a:b], batch["shift_labels"][a:b]) for a, b in bounds])
    return rows


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, True]}, "'input_ids' holds True, not an integer"),
        ({"input_ids": [1, 2.0]}, "'input_ids' holds 2.0, not an integer"),
        ({"input_ids": [[1, 2]]}, "'input_ids' holds [1, 2], not an integer"),
        ({"input_ids": "1 2"}, "'input_ids' holds '1 2', not a list of integers"),
        ({"input_ids": [1, -100]}, "'input_ids' holds -100, and no id is negative"),
        ({"input_ids": None, "labels": [1, 2]}, "'input_ids' is null"),
        ({"input_ids": []}, "nothing to score"),
        ({"input_ids": [1]}, "nothing to score"),
        (GOOD | {"labels": [1, -100]}, "nothing to score"),
        (GOOD | {"labels": [1]}, "'labels' has length 1 and 'input_ids' 2"),
        (GOOD | {"labels": [1, -1]}, "'labels' holds -1; a label is an id, or -100"),
        (GOOD | {"labels": 1}, "'labels' holds 1, not a list"),
        (GOOD | {"attention_mask": [1]}, "'attention_mask' has length 1"),
        (GOOD | {"attention_mask": [1, 2]}, "'attention_mask' holds 2"),
        (GOOD | {"attention_mask": [0, 0]}, "nothing to score"),
        (GOOD | {"completion_mask": [0, 1]}, "'completion_mask' is not supported; replace it by 'labels'"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "'attention_mask' has zeros between its ones"),
        ({"messages": []}, "'messages' holds [], not a list of messages"),
        ({"messages": "hi"}, "'messages' holds 'hi', not a list of messages"),
        ({"messages": chat("a")}, "nothing to score: the chat has no turn of the assistant's"),
        ({"messages": chat("a", " ")}, "message 2, the assistant's, is empty"),
        ({"messages": chat("a", None)}, "message 2 of 'messages' needs 'role' and 'content'"),
        ({"messages": chat("a", 7)}, "message 2 of 'messages' has the content 7, not text"),
        ({"messages": chat([{"type": "image"}], "b")}, "message 1 of 'messages' has the content [{'type': 'image'}]"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "message 1 of 'messages' has the role 'gpt'"),
        ({"messages": chat("\ud83e", "b")}, "the text holds '\\ud83e', half of a surrogate pair"),
        ({"messages": chat("a", "b"), "tools": "add"}, "'tools' holds 'add', not a list"),
        ({"prompt": chat("a", "b"), "completion": chat("c")}, "nothing to score: the completion has no turn"),
        ({"prompt": "a", "completion": None}, "'completion' is null"),
        ({"prompt": "a"}, "no column 'text' among ['prompt']"),
    ],
)
def test_the_check_names_a_broken_record(tmp_path, record, cause):
    with pytest.raises(CommandError, match=re.escape(f"a.jsonl, line 2: {cause}")):
        corpus(lines(tmp_path, [GOOD, record, GOOD])).check()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 300]}, "'input_ids' holds 300, outside the model's vocabulary of 300 ids"),
        (GOOD | {"labels": [1, 10**30]}, f"'labels' holds {10**30}, outside"),
        ({"prompt": "a", "completion": "b"}, "the tokenizer has no chat template"),
        ({"input_ids": [1] * 17}, "the record has 17 tokens and --sequence-length is 16; a record is never cut"),
    ],
)
def test_what_does_not_suit_the_model_is_named(tmp_path, record, cause):
    with pytest.raises(CommandError, match=re.escape(f"a.jsonl, line 2: {cause}")):
        tokens_of(lines(tmp_path, [GOOD, record, GOOD]))
    with pytest.raises(CommandError, match=re.escape(f"a.json, line 1: record 2: {cause}")):
        tokens_of(write(tmp_path / "a.json", json.dumps([GOOD, record])))


def test_the_length_that_is_named_fits_every_record(tmp_path):
    file = lines(tmp_path, [{"input_ids": [1] * count} for count in (20, 30, 25, 16)])
    with pytest.raises(CommandError, match=r"line 2: .* longest of 3 .* pass --sequence-length 30 "):
        tokens_of(file)
    assert tokens_of(file, length=30).records == 4


def test_padding_is_left_out(tmp_path):
    padded = {"input_ids": [0, 5, 6, 7, 0], "labels": [0, 5, -100, 9, 0], "attention_mask": [0, 1, 1, 1, 0]}
    assert records_of(lines(tmp_path, [padded])) == [([5, 6, 7], [-100, -100, 9])]


def test_a_record_with_text_stays_text(tmp_path):
    pair = {"prompt": "a", "completion": "b", "input_ids": [1, 2]}
    assert documents(lines(tmp_path, [pair | {"Text": "c"}, pair | {"text": None}])) == ["c"]
    assert documents(lines(tmp_path, [pair]), "--text-column", "prompt") == ["a"]
    with pytest.raises(CommandError, match="no column 'text'"):
        corpus(lines(tmp_path, [pair]), "--text-column", "text").check()


def test_ids_and_chats_mix_with_each_other_and_not_with_text(tmp_path):
    file = lines(tmp_path, [GOOD, {"prompt": "a", "completion": "b"}, {"messages": chat("a", "b"), "prompt": "c"}])
    assert tokens_of(file, chat_tokenizer(), length=64).scored == 1 + 2 + 2
    with pytest.raises(CommandError, match=r"text \(.*b.txt\) cannot be mixed with ids or chats \(.*a.jsonl, line 1\)"):
        corpus(file, write(tmp_path / "b.txt", "text")).check()


def test_every_format_gives_the_same_records(tmp_path):
    def calling(**arguments):
        return [*chat("a"), {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]

    rows = [{"messages": calling(x=0.5)}, {"messages": calling(y="z")}, {"messages": chat("a", "b")}]
    expected = records_of(lines(tmp_path, rows))
    assert [messages for messages, _, _ in expected] == [row["messages"] for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "structs.parquet")
    as_json = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(rows, features=as_json).to_parquet(tmp_path / "json.parquet")
    write(tmp_path / "array.json", json.dumps(rows, indent=2))
    for name in ["structs.parquet", "json.parquet", "array.json"]:
        assert records_of(tmp_path / name) == expected

    parquet.write_table(pyarrow.table({"input_ids": [[1, 2], [3, 4]], "labels": [None, [5, 6]]}), tmp_path / "b.pq")
    assert records_of(tmp_path / "b.pq") == [([1, 2], [-100, 2]), ([3, 4], [-100, 6])]


def test_a_table_holds_prompts_and_completions(tmp_path):
    file = write(tmp_path / "a.csv", 'id;Completion;Prompt\n1;007;"a;\nb"\n;;\n')
    assert records_of(file) == [(chat("a;\nb", "007"), None, [1])]
    with pytest.raises(CommandError, match="line 2: 'prompt' holds a list of messages, which CSV makes text"):
        records_of(write(file, f'prompt,completion\n"{chat("a")}",b\n'))


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("count", [2, 3, 30, 200])
def test_each_record_is_whole_in_one_sequence_on_one_side_of_the_split(tmp_path, monkeypatch, count, packs):
    monkeypatch.setattr(token_file, "BLOCK", 7)
    choose = random.Random(count)
    records = [
        {"input_ids": choose.choices([0, 256, 299], k=n), "labels": [*choose.choices([-100, 0], k=n - 1), 299]}
        for n in choose.choices([2, 2, 3, 5, 9, 16], k=count)
    ]
    file = tokens_of(lines(tmp_path, records), packs=packs)
    assert file.is_on_disk()
    expected = [(record["input_ids"][:-1], record["labels"][1:]) for record in records]
    for parts in (split_into_windows(file, 16), [all_windows(file, 16)]):
        assert [record for part in parts for row in rows_of(part) for record in row] == expected
        for part in parts:
            rows = rows_of(part)
            sizes = [sum(len(inputs) for inputs, _ in row) for row in rows]
            assert max(sizes) <= 16 and sum(sizes) == part.tokens
            assert packs or {len(row) for row in rows} == {1}
            samples = OrderedSamples(part, 3)
            batch = Packer(START, END)([samples[index] for index in range(len(samples))])
            assert (batch["shift_labels"] != -100).sum() == part.scored > 0
    if packs:
        assert all(size + len(row[0][0]) > 16 for size, row in zip(sizes, rows[1:], strict=False))
    assert file.path.stat().st_size == 4 * (sum(len(each["labels"]) + 1 for each in records) + 1) + 8 * len(rows)


def test_the_held_out_share_and_the_speed_count_no_padding(tmp_path):
    training, held_out = split_into_windows(tokens_of(lines(tmp_path, [{"input_ids": [1] * 11}] * 100)), 16)
    assert (len(training), len(held_out)) == (95, 5)
    assert ShuffledSamples(training, per_step=4, steps=1, seed=0).tokens_per_step == 40


def test_one_record_is_too_few_to_split(tmp_path):
    file = tokens_of(lines(tmp_path, [GOOD]))
    assert all_windows(file, 16).scored == 1
    with pytest.raises(CommandError, match="the data has one record"):
        split_into_windows(file, 16)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("record", [{"input_ids": [1, 2, 3, 4]}, {"text": "abcd"}])
def test_a_files_count_as_the_limit_gives_that_file(tmp_path, record, packs):
    file = lines(tmp_path, [record] * 50)
    first = tokens_of(file, limit=23, packs=packs)
    assert first.count == (26 if first.records else 23)
    assert all_windows(first, 16).scored == (15 if first.records else 22)
    assert tokens_of(file, limit=first.count, packs=packs) == first


def test_text_that_is_not_packed_has_the_same_targets_and_one_document_in_a_sequence(tmp_path):
    file = lines(tmp_path, ["a" * 15, "b" * 16, "c", "d" * 70])
    packed = split_into_windows(tokens_of(file), 16)
    expected = [[each for row in rows_of(part) for _, targets in row for each in targets] for part in packed]
    parts = list(map(rows_of, split_into_windows(tokens_of(file, packs=False), 16)))
    assert [[each for ((_, targets),) in part for each in targets] for part in parts] == expected
    assert [len(inputs) for ((inputs, _),) in parts[0]] == [16, 16, 1, 2, 16, 16, 16, 16, 2]


def test_a_file_of_text_holds_its_ids_and_nothing_else(tmp_path):
    file = tokens_of(lines(tmp_path, ["ab", "c"]))
    assert file.path.read_bytes() == b"\0\0b\0c\0\0\0d\0\0\0"
    assert file == TokenFile(file.path, count=6, dtype="<u2", sha256=sha256(file.path.read_bytes()).hexdigest())
