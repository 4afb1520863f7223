import itertools
import json
import random

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from fla_layers.cli.console import CommandError
from fla_layers.cli.data import tokenizing
from fla_layers.cli.data.byte_tokenizer import END_OF_TEXT, byte_tokenizer
from fla_layers.cli.data.corpus import Piece
from fla_layers.cli.data.tokenizing import SPAN, start_token, tokenize
from fla_layers.cli.generation import _encode

WORDS = ["the ", "fox", " naïve", "e\u0301", "漢字", "哈", "🦊", "'s", ". ", "\n", "\r\n", " ", "=", "a", "ab", *"0123"]
SPECIAL = ["<unk>", "<s>", "</s>"]


def random_text(seed, length, words=WORDS, repeats=(1,)):
    rng, text = random.Random(seed), ""
    while len(text) < length:
        text += rng.choice(words) * rng.choice(repeats)
    return text[:length]


def trained(model, trainer, pre_tokenizer, normalizer=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator([random_text(seed, 500, repeats=(1, 1, 1, 2, 9)) for seed in range(20)], trainer)
    return backend


def llama_kind():
    """SentencePiece's BPE: a space goes before the text, which is not split into words."""
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL + fallback, show_progress=False)
    saved = json.loads(trained(models.BPE(), trainer, pre_tokenizers.Metaspace()).to_str())["model"]
    return LlamaTokenizer(vocab=saved["vocab"], merges=[tuple(pair) for pair in saved["merges"]], add_bos_token=True)


def llama3_kind():
    """Byte-level BPE that takes digits in threes, counted from the start of the number."""
    steps = [
        pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend = trained(models.BPE(), trainer, pre_tokenizers.Sequence(steps), normalizers.NFC())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def t5_kind():
    """Unigram, whose own pieces include the special tokens. Its scores add up without rounding."""
    pieces = [*SPECIAL, "▁", "▁the", "fox", "漢字", "ab", "01", *"thefoxab0123=.'s</>"]
    backend = Tokenizer(models.Unigram([(piece, -1 - index / 64) for index, piece in enumerate(pieces)], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


HUB_IDS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]


@pytest.fixture(
    scope="module",
    params=[
        *(byte_tokenizer, llama_kind, llama3_kind, t5_kind),
        *(pytest.param(name, marks=pytest.mark.hub) for name in HUB_IDS),
    ],
)
def tokenizer(request):
    return request.param() if callable(request.param) else AutoTokenizer.from_pretrained(request.param)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(tokenizing, "SPAN", 1000)
    monkeypatch.setattr(tokenizing, "BATCH", 5000)


def in_pieces(documents, seed=0):
    rng = random.Random(seed)
    for text in documents:
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=3)), len(text)]
        for number, (start, end) in enumerate(itertools.pairwise(cuts)):
            yield Piece(text[start:end], number == 3)


def streamed(documents, tokenizer):
    """The ids and the number of bytes of each document."""
    results, ids, text_bytes = [], [], 0
    for part in tokenize(in_pieces(documents), tokenizer):
        assert part.ids.dtype == np.int32
        ids, text_bytes = ids + part.ids.tolist(), text_bytes + part.text_bytes
        if part.ends_document:
            results.append((ids, text_bytes))
            ids, text_bytes = [], 0
    return results


def whole(documents, tokenizer):
    return [(tokenizer.encode(text, add_special_tokens=False, verbose=False), len(text.encode())) for text in documents]


def test_documents_in_pieces_get_the_ids_of_the_whole(tokenizer, short_spans):
    documents = [
        *(random_text(length, length) for length in (1, 7, 999, 1000, 1001, 1488, 1489, 4000)),
        random_text(0, 4000, words=["漢字", "哈", "fox", "ab", "🦊"]),
        random_text(0, 3001, words="0123"),
        *(random_text(seed, 5000, repeats=(1, 1, 3, 40, 301)) for seed in range(3)),
        *(f"the {run * 2001} fox" for run in ("a", " ", "\r\n")),
    ]
    assert streamed(documents, tokenizer) == whole(documents, tokenizer)


def test_spans_of_the_real_size():
    documents, tokenizer = [random_text(0, 2 * SPAN + 5), "fox"], llama_kind()
    assert streamed(documents, tokenizer) == whole(documents, tokenizer)


def test_a_tokenizer_written_in_python(short_spans):
    documents = [random_text(0, 2500), "a</s>"]
    ids = [ids for ids, _ in streamed(documents, ByT5Tokenizer())]
    assert ids == [[byte + 3 for byte in text.encode()] for text in documents]


def test_text_that_spells_a_special_token_stays_text(tokenizer):
    ((ids, _),) = streamed([f"a{'a'.join(tokenizer.all_special_tokens)} </s> {END_OF_TEXT}"], tokenizer)
    # Unigram vocabularies lack some of the characters.
    unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
    assert set(ids) & set(tokenizer.all_special_ids) <= unknown
    assert len(ids) > 2 * len(tokenizer.all_special_tokens) + 4


def test_a_prompt_that_spells_a_special_token_stays_text():
    tokenizer = t5_kind()
    assert tokenizer.convert_ids_to_tokens(_encode("a</s>", tokenizer)) == ["▁", *"a</s>"]


@pytest.mark.parametrize("make", [byte_tokenizer, t5_kind])
def test_an_added_word_keeps_its_id(make):
    tokenizer = make()
    tokenizer.add_tokens(["vixen"])
    ((ids, _),) = streamed(["the vixen"], tokenizer)
    assert ids[-1] == len(tokenizer) - 1


def test_saved_truncation_and_padding_have_no_effect():
    documents, tokenizer = ["a", random_text(0, 100)], llama3_kind()
    expected = whole(documents, tokenizer)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding()
    assert streamed(documents, tokenizer) == expected


@pytest.mark.parametrize(
    "piece",
    [Piece("the fox. ", True), Piece("", True), Piece("the fox. ", False), Piece("a", False)],
    ids=["records", "empty", "one-document", "one-word"],
)
def test_it_reads_only_a_little_ahead(piece, short_spans, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_JOINED_SPAN", 3000)
    source = iter([piece._replace(text="0"), *[piece] * 50_000])
    next(tokenize(source, llama3_kind()))
    assert len(list(source)) > 40_000


def test_a_run_too_long_to_encode_whole_loses_no_text_and_warns_once(short_spans, monkeypatch, capsys):
    monkeypatch.setattr(tokenizing, "MAX_JOINED_SPAN", 3000)
    text, tokenizer = "0" + "a" * 10_000 + "fox", llama3_kind()
    ((ids, text_bytes),) = streamed([text], tokenizer)
    assert ("".join(tokenizer.convert_ids_to_tokens(ids)), text_bytes) == (text, len(text))
    assert capsys.readouterr().err.count("tokenized in parts") == 1


def test_a_document_follows_the_start_token_or_else_the_end_token():
    tokenizer = llama3_kind()
    assert start_token(tokenizer) == SPECIAL.index("<s>")
    tokenizer.bos_token = None
    assert start_token(tokenizer) == SPECIAL.index("</s>")
    tokenizer.eos_token = None
    with pytest.raises(CommandError, match="neither a start-of-text nor an end-of-text token"):
        start_token(tokenizer)
