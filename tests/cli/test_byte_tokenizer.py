import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from fla_layers.cli.data.byte_tokenizer import END_OF_TEXT, byte_tokenizer, ids_are_bytes
from fla_layers.cli.data.corpus import Piece
from fla_layers.cli.data.tokenizing import tokenize


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "  spaces , before . marks n't \r\n\t ",
        f"a{END_OF_TEXT}b <s> <0x41> Ġ",
        "e\u0301 é 漢字 🦊 \ufeff \ufffd",
        "".join(map(chr, range(0x900))),
    ],
    ids=["empty", "spaces", "special", "unicode", "every-low-character"],
)
def test_ids_are_the_bytes_and_decode_exactly(reloaded, text):
    ids = reloaded(text, split_special_tokens=True)["input_ids"]
    assert ids == list(text.encode())
    assert reloaded.decode(ids, skip_special_tokens=True) == text
    (streamed,) = tokenize([Piece(text, True)], reloaded)
    assert (streamed.ids.tolist(), streamed.text_bytes) == (ids, len(ids))


def test_the_only_other_id_ends_a_document(reloaded):
    assert (len(reloaded), reloaded.eos_token_id, reloaded.pad_token_id) == (257, 256, 256)
    assert reloaded.encode(f"a{END_OF_TEXT}") == [97, 256]  # how TRL ends a text


def test_the_shortcut_is_taken_only_while_ids_are_bytes(reloaded):
    assert ids_are_bytes(reloaded)
    changed = byte_tokenizer()
    assert ids_are_bytes(changed)
    changed.backend_tokenizer.normalizer = normalizers.Lowercase()
    (streamed,) = tokenize([Piece("A", True)], changed)
    assert streamed.ids.tolist() == [ord("a")]
