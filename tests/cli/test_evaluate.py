import itertools
import json
import math
import random
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fla_layers.cli.data.byte_tokenizer import END_OF_TEXT, byte_tokenizer
from fla_layers.cli.data.corpus import Piece
from fla_layers.cli.data.examples import Example
from fla_layers.cli.data.tokenizing import Tokens
from fla_layers.cli.evaluation import first_bytes, score, score_examples, tokens_per_pass
from fla_layers.cli.main import main
from tests.cli.data.chat_templates import chat, chat_tokenizer
from tests.cli.support import CHECKOUT, LINE, QUICK, read_log, run_python
from tests.helpers import DEVICE
from tests.models.fla_format import SMALL, as_saved, random_weights, write
from tests.models.oracle import document_logits
from tests.models.support import HYBRID, VOCAB_SIZE, make_model

START = 1
WINDOWED = ["gla", {"type": "cascade", "window": 5}]
DOCUMENTS = [LINE, "a", f"{END_OF_TEXT} stays text", LINE * 3]
OTHER_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def other_model(kind="llama", vocab_size=257, **options):
    tokens = {"vocab_size": vocab_size, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(
        kind, **OTHER_SIZES, **tokens, num_key_value_heads=2, initializer_range=0.2, **options
    )
    return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def summed_nats(logits_of, documents, start, context_length=None):
    nats = 0.0
    for ids in documents:
        for first in range(0, len(ids), context_length or len(ids) or 1):
            row = torch.tensor([start, *ids[first:][:context_length]])
            nats -= logits_of(row[:-1]).cpu().log_softmax(1).gather(1, row[1:, None]).sum().item()
    return nats


@torch.no_grad()
def nats_in_one_pass(model, *arguments):
    """In float64, a document or part at a time, with no cache."""
    model.double()
    return summed_nats(lambda ids: model(ids[None].to(DEVICE), use_cache=False).logits[0], *arguments)


def oracle_nats(weights, layer_options, *arguments):
    exact = {name: tensor.cpu().double() for name, tensor in weights.items()}
    return summed_nats(lambda ids: document_logits(exact, ids, layer_options), *arguments)


def random_documents(lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]


def in_parts(documents, size=7):
    for ids in documents:
        for first in range(0, len(ids) + 1, size):
            part = ids[first : first + size]
            yield Tokens(np.array(part, np.int32), 2 * len(part), first + size > len(ids))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for number, text in enumerate(DOCUMENTS):
        (folder / f"{number}.txt").write_bytes(text.encode())
    return folder


@pytest.fixture
def figures(capsys, data):
    def run(folder, *flags, data=data):
        capsys.readouterr()
        arguments = ["evaluate", "--model", folder, "--data", data, "--precision", "float32", *flags]
        assert main([str(argument) for argument in arguments]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_batched_and_streamed_documents_equal_the_oracle():
    model, documents = make_model(mixers=HYBRID), random_documents([3, 140, 1, 20])
    expected = oracle_nats(model.state_dict(), [{"use_short_conv": True}, {"num_heads": 4}], documents, START)
    assert score(model, in_parts(documents), START, 128, None).nats == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("context_length", [None, 1, 5, 8, 16, 19])
@pytest.mark.parametrize("mixers", [WINDOWED, HYBRID, None], ids=["windowed", "hybrid", "mistral"])
def test_each_token_is_scored_once_wherever_the_cuts_fall(mixers, context_length):
    model = make_model(mixers=mixers) if mixers else other_model("mistral", sliding_window=11).double()
    lengths = [3, 0, 2] if context_length == 1 else [8, 9, 0, 16, 1, 39, 17]
    documents = random_documents(lengths)
    totals = score(model, in_parts(documents), START, 8, context_length)
    # Mistral's norms work in float32.
    expected = pytest.approx(nats_in_one_pass(model, documents, START, context_length), rel=1e-10 if mixers else 1e-6)
    assert totals.nats == expected
    assert (totals.tokens, totals.text_bytes, totals.documents) == (sum(lengths), 2 * sum(lengths), len(lengths))
    assert totals.split_documents == sum(length > (context_length or math.inf) for length in lengths)


def test_short_documents_share_passes_and_wait_in_bounded_numbers():
    model, documents, shapes = make_model(), random_documents([2, 9, 5] * 30), []
    expected = nats_in_one_pass(model, documents, START)
    source, unread = iter(list(in_parts(documents, size=10))), []
    model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:2]))
    model.register_forward_pre_hook(lambda *_: unread.append(source.__length_hint__()))
    progress = []
    assert score(model, source, START, 256, None, progress.append).nats == pytest.approx(expected, rel=1e-10)
    assert sum(progress) == sum(map(len, documents))
    assert len(shapes) == len(progress) == math.ceil(len(documents) / 4)
    assert sum(rows * width for rows, width in shapes) < 1.1 * sum(map(len, documents))
    assert unread[0] > 0


@pytest.mark.parametrize(("mixers", "context_length"), [(WINDOWED, None), (HYBRID, 96)], ids=["windowed", "hybrid"])
def test_memory_does_not_grow_with_the_document(mixers, context_length):
    model, cache_bytes, all_logits = make_model(mixers=mixers), [], []

    def watch(_, __, output):
        assert output.logits.shape[:2].numel() <= 32
        assert all(earlier() is None for earlier in all_logits)
        all_logits.append(weakref.ref(output.logits))
        cache_bytes.append(output[-1].nbytes)

    model.register_forward_hook(watch)
    score(model, in_parts(random_documents([32 * 30])), START, 32, context_length)
    assert len(cache_bytes) == 30
    assert max(cache_bytes[6:]) <= max(cache_bytes[:6])


def test_a_large_vocabulary_shortens_the_passes():
    model = make_model(vocab_size=50_257).cpu()
    assert 2**26 < 4 * 50_257 * tokens_per_pass(model) <= 2**27


@pytest.mark.parametrize(
    ("build", "flags", "context_length", "split_documents"),
    [
        (lambda: make_model(torch.float32, vocab_size=257), [], None, 0),
        (lambda: make_model(torch.bfloat16, vocab_size=300, mixers=WINDOWED), ["--backend", "torch"], None, 0),
        (lambda: make_model(torch.float32, vocab_size=257, mixers=HYBRID), [], 8192, 0),
        (lambda: make_model(torch.float32, vocab_size=257), ["--context-length", 30], 30, 2),
        (lambda: other_model(max_position_embeddings=64), [], 64, 1),
        (lambda: other_model("gpt2", max_position_embeddings=64), [], 64, 1),
    ],
    ids=["gla", "windowed", "hybrid", "flag", "llama", "gpt2"],
)
def test_the_figures(tmp_path, figures, build, flags, context_length, split_documents):
    model, documents = build(), [list(text.encode()) for text in DOCUMENTS]
    result = figures(save(model, tmp_path), *flags)
    size = sum(map(len, documents))
    loss = nats_in_one_pass(model, documents, 256, context_length) / size
    assert result == {
        "loss": pytest.approx(loss, rel=1e-5),
        "perplexity": pytest.approx(math.exp(loss), rel=1e-4),
        "bits_per_byte": pytest.approx(loss / math.log(2), rel=1e-5),
        "tokens": size,
        "bytes": size,
        "documents": len(DOCUMENTS),
        "split_documents": split_documents,
        "context_length": context_length,
        "precision": "float32",
    }


@pytest.mark.parametrize(
    ("mixers", "context_length"),
    [
        (["gla"], None),
        (HYBRID, 48),
        (WINDOWED, None),
        ([{"type": "cascade", "window": 64}], 48),
        (["neighborhood"], 48),
    ],
    ids=["gla", "hybrid", "short window", "long window", "neighborhood"],
)
def test_attention_looks_no_further_than_it_was_trained_to(tmp_path, figures, text_file, mixers, context_length):
    folder = save(make_model(torch.float32, vocab_size=257, mixers=mixers), tmp_path)
    in_place = ["--model", folder, "--output-dir", folder, "--overwrite", "--data", text_file, *QUICK]
    assert main(["train", *map(str, in_place)]) == 0
    assert figures(folder)["context_length"] == context_length
    if mixers == HYBRID:
        assert main(["train", *map(str, in_place), "--sequence-length", "16"]) == 0
        assert figures(folder) == figures(folder, "--context-length", 48)
        assert figures(folder, "--context-length", 100)["context_length"] == 100


def test_another_tokenizer_changes_the_tokens_and_not_the_bytes(tmp_path, figures):
    model, tokenizer = make_model(torch.float32, vocab_size=258), byte_tokenizer()
    tokenizer.add_tokens(["naïve"])
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    result = figures(tmp_path / "model", "--tokenizer", tmp_path / "tokenizer")
    documents = [list(text.encode().replace("naïve".encode(), b"\0")) for text in DOCUMENTS]
    documents = [[byte or 257 for byte in ids] for ids in documents]
    nats, size = nats_in_one_pass(model, documents, 256), len("".join(DOCUMENTS).encode())
    assert (result["tokens"], result["bytes"]) == (sum(map(len, documents)), size)
    assert result["loss"] == pytest.approx(nats / result["tokens"], rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_a_checkpoint_of_flas_equals_the_oracle(tmp_path, figures):
    config = SMALL | {"vocab_size": 257, "max_position_embeddings": 4}
    weights = random_weights(config)
    byte_tokenizer().save_pretrained(write(tmp_path, config, as_saved(config, weights)))
    result = figures(tmp_path)
    nats = oracle_nats(weights, [{}, {}], [list(text.encode()) for text in DOCUMENTS], 256)
    assert result["loss"] == pytest.approx(nats / result["tokens"], rel=1e-5)


@pytest.mark.parametrize("saved_as", [torch.float32, torch.float16, torch.bfloat16])
def test_bfloat16_is_close_to_float32(tmp_path, figures, saved_as):
    folder = save(make_model(saved_as, vocab_size=257, mixers=HYBRID), tmp_path)
    exact, rounded = figures(folder), figures(folder, "--precision", "bfloat16")
    assert rounded["precision"] == "bfloat16"
    assert 0 < abs(rounded["loss"] / exact["loss"] - 1) < 2**-7


def test_max_bytes_scores_the_start_of_the_text(tmp_path, figures):
    folder = save(make_model(torch.float32, vocab_size=257), tmp_path / "model")
    (tmp_path / "start.txt").write_text("The na")
    assert figures(folder, "--max-bytes", 7) == figures(folder, data=tmp_path / "start.txt")


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (1, []),
        (2, [("é", True)]),
        (3, [("é", False), ("", True)]),
        (6, [("é", False), ("€a", True)]),
        (7, [("é", False), ("€a", True)]),
        (8, [("é", False), ("€a", True), ("é", True)]),
    ],
)
def test_the_limit_ends_an_endless_stream_between_characters(limit, expected):
    assert list(first_bytes(itertools.cycle([Piece("é", False), Piece("€a", True)]), limit)) == expected


def test_a_perplexity_beyond_float64_is_null(tmp_path, figures):
    model = make_model(torch.float32, vocab_size=257)
    model.lm_head.weight.data *= 1e4
    result = figures(save(model, tmp_path))
    assert result["loss"] > 710
    assert result["perplexity"] is None


def damaged_model():
    model = make_model(torch.float32, vocab_size=257)
    model.lm_head.weight.data[0, 0] = math.nan
    return model


def long_rope_model():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    limits = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    return other_model("phi3", rope_parameters={"rope_type": "longrope", **factors}, **limits)


@pytest.mark.parametrize(
    ("build", "flags", "message"),
    [
        (damaged_model, [], "the loss is nan"),
        (lambda: other_model(max_position_embeddings=64), ["--context-length", 65], "the model's limit is 64"),
        (long_rope_model, ["--context-length", 17], "the model's limit is 16"),
        (other_model, ["--backend", "torch"], "--backend applies to this package's models"),
        (lambda: other_model("bert"), [], "cannot evaluate a BertLMHeadModel"),
        (lambda: other_model("mamba"), [], "cannot evaluate a MambaForCausalLM"),
        (lambda: other_model("gemma3_text", use_bidirectional_attention=True), [], "looks ahead"),
        (lambda: other_model(is_causal=False), [], "looks ahead"),
        (lambda: other_model("mpt", max_seq_len=64), ["--context-length", 65], "the model's limit is 64"),
    ],
    ids=["nan", "positions", "long-rope", "backend", "encoder", "recurrent", "both-ways", "not-causal", "max-seq-len"],
)
def test_what_cannot_be_scored_is_refused(tmp_path, refusal, data, build, flags, message):
    assert message in refusal("evaluate", "--model", save(build(), tmp_path), "--data", data, *flags)


def test_text_without_tokens_is_refused(tmp_path, refusal):
    (tmp_path / "fox.txt").write_text("🦊", encoding="utf-8")
    flags = ["--model", save(other_model(), tmp_path / "model"), "--data", tmp_path / "fox.txt", "--max-bytes", 3]
    assert "nothing to score" in refusal("evaluate", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "missing", "--data", "good.txt"], "'missing' does not exist"),
        (["--model", "owner/name", "--tokenizer", "./missing", "--data", "good.txt"], "missing' does not exist"),
        (["--model", "owner/name", "--data", "missing.txt"], "missing.txt"),
        (["--model", "owner/name", "--data", "good.txt", "bad.txt"], "bad.txt"),
        (["--model", "owner/name"], "required: --data"),
    ],
)
def test_a_mistake_is_refused_in_one_line_before_torch_is_imported(tmp_path, flags, message):
    (tmp_path / "good.txt").write_text("text")
    (tmp_path / "bad.txt").write_bytes(b"caf\xe9 au lait")
    result = run_python(
        "-X", "importtime", "-m", "fla_layers", "evaluate", *flags, cwd=tmp_path, PYTHONPATH=str(CHECKOUT)
    )
    imports = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    (line,) = [line for line in result.stderr.splitlines() if line not in imports]
    assert (result.returncode, result.stdout) in [(1, ""), (2, "")]
    assert message in line
    modules = {line.split("|")[-1].strip() for line in imports}
    assert "fla_layers.cli.evaluate" in modules
    assert not modules & {"torch", "transformers"}


@torch.no_grad()
def test_each_label_of_a_record_is_scored_after_all_its_earlier_ids():
    model, choose, examples, expected = make_model(mixers=HYBRID), random.Random(1), [], 0.0
    for ids in random_documents([2, 9, 10, 17, 30, 5]):
        labels = [-100, *choose.choices([-100, 3, 4], k=len(ids) - 2), 5]
        examples.append(Example(np.array(ids), np.array(labels)))
        scores = model(torch.tensor([ids], device=DEVICE)).logits[0].log_softmax(1)
        expected -= sum(scores[place, label].item() for place, label in enumerate(labels[1:]) if label != -100)
    totals = score_examples(model, examples, 8)
    assert totals.nats == pytest.approx(expected, rel=1e-10)
    assert (totals.tokens, totals.documents) == (sum((labels >= 0).sum() for _, labels in examples), 6)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    make_model(torch.float32, vocab_size=len(chat_tokenizer())).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def test_chats_get_the_held_out_loss_of_training(chat_model, figures, tmp_path):
    (file := tmp_path / "a.jsonl").write_text((json.dumps({"messages": chat("a", "bc", "d", "e")}) + "\n") * 3)
    flags = ["--model", chat_model, "--data", file, "--output-dir", tmp_path / "out", "--precision", "float32"]
    assert main(["train", *map(str, flags), *QUICK]) == 0
    result = figures(tmp_path / "out", data=file)
    assert result["loss"] == pytest.approx(read_log(tmp_path / "out")["held_out_loss"], rel=1e-5)
    assert [result[key] for key in ("tokens", "documents", "bytes", "bits_per_byte")] == [15, 3, None, None]


@pytest.mark.parametrize(
    ("ids", "flags", "cause"),
    [
        ([1, 999], [], "a.jsonl, line 2: 'input_ids' holds 999, outside the model's vocabulary"),
        ([1] * 5, ["--context-length", 4], "a.jsonl, line 2: the record has 5 tokens and --context-length is 4"),
        ([1, 2], ["--max-bytes", 4], "--max-bytes counts text"),
        ([1, 2], ["--device", "abacus"], "--device is 'abacus'"),
    ],
)
def test_records_are_refused_before_any_is_scored(chat_model, refusal, tmp_path, monkeypatch, ids, flags, cause):
    monkeypatch.setattr("fla_layers.cli.evaluation.score_examples", lambda *_: pytest.fail("scoring began"))
    (file := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": each}) for each in [[1, 2], ids]))
    assert cause in refusal("evaluate", "--model", chat_model, "--data", file, *flags)
