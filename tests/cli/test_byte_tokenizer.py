import pytest
from transformers import AutoTokenizer

from fla_layers.cli.data.byte_tokenizer import END_OF_TEXT, byte_tokenizer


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
    ids = reloaded(text)["input_ids"]
    assert ids == list(text.encode())
    assert reloaded.decode(ids, skip_special_tokens=True) == text


def test_the_only_other_id_ends_a_document(reloaded):
    assert (len(reloaded), reloaded.eos_token_id, reloaded.pad_token_id) == (257, 256, 256)
