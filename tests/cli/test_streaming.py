import io

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from fla_layers.cli.streaming import ContinuationStreamer, ReplyStreamer


def stream(tokenizer, prompt, ids):
    """All that has been written after each token, and after the end."""
    output = io.StringIO()
    streamer = ContinuationStreamer(tokenizer, output)
    streamer.put(torch.tensor([list(prompt)]))
    written = []
    for token in ids:
        streamer.put(torch.tensor([token]))
        written.append(output.getvalue())
    streamer.end()
    return [*written, output.getvalue()]


def test_a_character_is_written_with_its_last_byte():
    written = stream(byte_tokenizer(), b"prompt", [*"a€,".encode(), 256])
    assert written == ["a", "a", "a", "a€", "a€,", "a€,", "a€,\n"]


def test_any_bytes_come_out_as_python_decodes_them():
    content = bytes(torch.randint(256, (500,)).tolist()) + "🦊".encode()[:3]
    assert stream(byte_tokenizer(), "ends in \ufffd".encode(), content)[-1] == content.decode(errors="replace") + "\n"


def test_spaces_that_belong_to_a_token_survive():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    words.decoder = decoders.Metaspace()
    assert stream(PreTrainedTokenizerFast(tokenizer_object=words), [0], [1, 0])[-1] == " two one\n"


@pytest.mark.parametrize(
    ("generated", "written"),
    [
        (b"a<<b>c", ["a", "a", "a<", "a<", "a<", "a<", "a<\n"]),
        (b"<bc<", ["", "", "<bc", "<bc", "<bc<\n"]),
        (b"<b.c", ["", "", "", "", "<b\n"]),
    ],
    ids=["end text", "only its start", "end token"],
)
def test_a_reply_holds_back_what_may_be_its_end(generated, written):
    streamer = ReplyStreamer(byte_tokenizer(), output := io.StringIO(), [ord(".")], "<b>")
    seen = []
    for ids in [[[*b"prompt."]], *([token] for token in generated)]:
        streamer.put(torch.tensor(ids))
        seen.append(output.getvalue())
    streamer.end()
    assert [*seen[1:], output.getvalue()] == written and f"{streamer.text}\n" == written[-1]
