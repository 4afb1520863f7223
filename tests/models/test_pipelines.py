import pytest
import torch
from transformers import pipeline

from fla_layers import FLAForSequenceClassification, FLAForTokenClassification
from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.helpers import DEVICE
from tests.models.support import HYBRID, greedy_by_full_passes, make_model, with_and_without_softmax

TEXTS = ["Hi", "A longer text, naïve too"]


def saved_pipeline(task, folder, **options):
    tokenizer = byte_tokenizer()
    model = make_model(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **options)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, pipeline(task, str(folder), device=DEVICE)


def encode(text):
    return torch.tensor([list(text.encode())], device=DEVICE)


@with_and_without_softmax
def test_text_generation(mixers, tmp_path):
    model, generate = saved_pipeline("text-generation", tmp_path, mixers=mixers)
    expected = [generate.tokenizer.decode(greedy_by_full_passes(model, encode(text), 5)[0]) for text in TEXTS]
    for batch_size in (1, 2):
        results = generate(TEXTS, max_new_tokens=5, do_sample=False, batch_size=batch_size)
        assert [result["generated_text"] for (result,) in results] == expected


@pytest.mark.parametrize("padding_side", ["left", "right"])
@with_and_without_softmax
def test_text_classification(mixers, padding_side, tmp_path):
    options = {"kind": FLAForSequenceClassification, "mixers": mixers, "id2label": dict(enumerate("abc"))}
    model, classify = saved_pipeline("text-classification", tmp_path, **options)
    classify.tokenizer.padding_side = padding_side
    for text, result in zip(TEXTS, classify(TEXTS, batch_size=2), strict=True):
        score, index = model(encode(text)).logits[0].softmax(0).max(0)
        assert result == {"label": "abc"[index], "score": pytest.approx(score.item(), rel=1e-5)}


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_token_classification(padding_side, tmp_path):
    options = {"kind": FLAForTokenClassification, "mixers": HYBRID, "id2label": dict(enumerate("abc"))}
    model, tag = saved_pipeline("token-classification", tmp_path, **options)
    tag.tokenizer.padding_side = padding_side
    for text, result in zip(TEXTS, tag(TEXTS, batch_size=2), strict=True):
        scores, classes = model(encode(text)).logits[0].softmax(1).max(1)
        assert [token["entity"] for token in result] == ["abc"[index] for index in classes]
        assert [token["score"] for token in result] == pytest.approx(scores.tolist(), rel=1e-5)
