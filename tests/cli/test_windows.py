import pytest
import torch

from fla_layers.cli.data.byte_tokenizer import END_OF_TEXT, byte_tokenizer
from fla_layers.cli.data.windows import MAX_HELD_OUT_TOKENS, PIECE_CHARACTERS, split_into_windows, tokenize


def stacked(windows):
    return torch.stack([windows[index]["input_ids"] for index in range(len(windows))])


def test_only_the_end_of_a_document_gets_the_end_token():
    documents = ["é" * PIECE_CHARACTERS, END_OF_TEXT, "xy€" * PIECE_CHARACTERS + "z"]
    expected = [token for text in documents for token in [*text.encode(), 256]]
    assert tokenize(documents, byte_tokenizer()).tolist() == expected


@pytest.mark.parametrize("count", [40, 41, 1000, 4999])
@pytest.mark.parametrize("length", [2, 16, 2048])
def test_windows_cover_the_stream_and_never_cross_the_split(count, length):
    training, held_out = map(stacked, split_into_windows(torch.arange(count), length))
    boundary = count - count // 20
    assert training.shape[1] == min(length, boundary)
    assert training[:, 1:].unique().tolist() == list(range(1, boundary))
    assert held_out.min() == boundary
    scored = held_out[:, 1:].flatten().tolist()
    assert scored == list(range(boundary + 1, scored[-1] + 1))
    assert scored[-1] > count - length


def test_a_large_corpus_holds_out_a_bounded_part():
    _, held_out = split_into_windows(torch.zeros(30 * MAX_HELD_OUT_TOKENS, dtype=torch.uint8), 2048)
    assert len(held_out.tokens) == MAX_HELD_OUT_TOKENS
