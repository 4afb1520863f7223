import os
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from fla_layers.cli import conversation, standard_input
from fla_layers.cli.conversation import EndOfTurn, end_of_turn
from fla_layers.cli.loading import load_saved
from fla_layers.cli.main import main
from fla_layers.models.shared_prefix import CannotSharePrefixes
from fla_layers.models.shared_prefix.resumption import TEMPLATE_TOKENS
from tests.cli.chat_support import (
    END,
    NOT_LETTERS,
    START,
    TEMPLATE,
    chat_model,
    chat_tokenizer,
    pipe_in,
    plain_turns,
    reciting,
    save_chat_model,
)
from tests.helpers import DEVICE
from tests.integrations.support import HYBRIDS, LLAMA_STYLE

LINES = ["What did the naïve fox pay for its mask?", "And where did it buy that, do you know?", "Thanks."]
QUICK = ["gla", "hybrid", "qwen3_5_text", "llama"]
OTHERS = [name for name in [*HYBRIDS, *LLAMA_STYLE] if name not in QUICK and "-" not in name]
# Like a reasoning model's: the prompt opens a thought, and later turns have neither that nor the reply's start.
THINKING = TEMPLATE.replace("m.content", "m.content[2:] | trim if m.role == 'assistant' else m.content").replace(
    "assistant\n{% endif", "assistant\n<think>{% endif"
)
PLAIN_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def chat(monkeypatch, capsys):
    """The result's `read` has the ids that reached the embedding. Counting them turns CUDA graphs off."""

    def run(folder, content, *flags, count=True, status=0):
        read, load = [], conversation.load_generator

        def load_and_count(*arguments):
            model, tokenizer = load(*arguments)
            if count:
                embedding = model.get_input_embeddings()
                embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].flatten().tolist()))
            return model, tokenizer

        capsys.readouterr()
        with monkeypatch.context() as patches:
            patches.setattr(conversation, "load_generator", load_and_count)
            pipe_in(patches, "".join(f"{line}\n" for line in content) if isinstance(content, list) else content)
            assert main(["chat", "--model", folder, *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return SimpleNamespace(out=out, err=err, read=read, ids=[token for call in read for token in call])

    return run


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = chat_model("llama", max_position_embeddings=100)
    return save_chat_model(tmp_path_factory.mktemp("llama"), model, suppress_tokens=NOT_LETTERS)


def output_of(turns):
    return "".join(f"{reply}\n" for _, reply in turns)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_each_token_is_read_once_and_replies_are_those_of_plain_generate(chat, tmp_path, name):
    folder = save_chat_model(tmp_path, model := chat_model(name), suppress_tokens=NOT_LETTERS)
    turns = plain_turns(model, LINES, system=["Be brief."], max_new_tokens=3)
    result = chat(folder, LINES, "--system", "Be brief.", "--max-new-tokens", 3)
    assert result.out == output_of(turns)
    prompt, reply = turns[-1]
    assert result.ids == [*prompt, *reply.encode()[:-1]]
    assert result.err.count("cached") == 2 and result.err.count("cut off at --max-new-tokens 3") == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_replies_that_are_long_enough_for_a_cuda_graph(chat, tmp_path, name):
    folder = save_chat_model(tmp_path, model := chat_model(name), suppress_tokens=NOT_LETTERS)
    result = chat(folder, LINES, "--max-new-tokens", 20, count=False)
    assert result.out == output_of(turns := plain_turns(model, LINES, max_new_tokens=20))
    assert f"({len(turns[1][0]) + 19} cached)" in result.err


@pytest.mark.parametrize("name", ["hybrid", "llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cause", ["template", "encoding"])
def test_only_a_reply_that_changes_is_read_again(chat, tmp_path, name, cause):
    # A lone continuation byte decodes to U+FFFD, which encodes to three others.
    template, allowed = (THINKING, range(97, 123)) if cause == "template" else (TEMPLATE, range(128, 160))
    suppressed = [token for token in range(END + 1) if token not in allowed]
    folder = save_chat_model(tmp_path, model := chat_model(name), template, suppress_tokens=suppressed)
    turns = plain_turns(model, LINES, template, max_new_tokens=4)
    result = chat(folder, LINES, "--max-new-tokens", 4)
    assert result.out == output_of(turns)
    passes, prompts = [ids for ids in result.read if len(ids) > 1], [prompt for prompt, _ in turns]
    for ids, before, prompt in zip(passes[1:], prompts[:-1], prompts[1:], strict=True):
        again = len(before) - (len(prompt) - len(ids))
        assert ids == prompt[-len(ids) :] and again <= (TEMPLATE_TOKENS if cause == "template" else 0)


def test_the_cache_grows_with_the_conversation(chat, llama, monkeypatch):
    expected = chat(llama, ["a", "b", "c"], "--max-new-tokens", 2).ids
    monkeypatch.setattr(conversation, "SPARE_CACHE_BYTES", 0)
    assert chat(llama, ["a", "b", "c"], "--max-new-tokens", 2).ids == expected


def test_a_model_that_cannot_use_the_cache_reads_everything_and_says_so(chat, tmp_path):
    folder = save_chat_model(tmp_path, model := chat_model("bloom"), suppress_tokens=NOT_LETTERS)
    result = chat(folder, LINES, "--max-new-tokens", 3)
    assert result.out == output_of(plain_turns(model, LINES, max_new_tokens=3))
    assert result.err.count("will read the whole conversation again") == 1


def test_a_reply_goes_on_if_the_cache_is_refused_midway(chat, llama, monkeypatch):
    expected, generate = chat(llama, ["a", "b"], "--max-new-tokens", 5).out, conversation.shared_prefix_generate

    def refuse_in_the_third_step(model, streamer, logits_processor, **arguments):
        def refuse(_, scores):
            if len(streamer.ids) == 2:
                raise CannotSharePrefixes("it dropped its cache")
            return scores

        generate(model, streamer=streamer, logits_processor=[*logits_processor, refuse], **arguments)

    monkeypatch.setattr(conversation, "shared_prefix_generate", refuse_in_the_third_step)
    result = chat(llama, ["a", "b"], "--max-new-tokens", 5)
    assert result.out == expected and "it dropped its cache" in result.err


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (TEMPLATE, [*b"\nHi", END, *b"XY"]),
        (TEMPLATE.replace("<|end|>", "</T>"), b"\nHi</T>XY"),
        (PLAIN_TEXT.replace("}}: ", "}}:").replace("m.role", "m.role | replace('user', 'Q')"), b":Hi\nQ:"),
    ],
    ids=["token", "text", "next speaker"],
)
def test_a_reply_stops_at_the_end_of_turn_which_the_model_does_not_name(chat, tmp_path, template, script):
    folder = save_chat_model(tmp_path, chat_model("gla"), template, **reciting(*script))
    result = chat(folder, ["a", "b"], "--max-new-tokens", 12)
    assert result.out == "Hi\nHi\n" and "cut off" not in result.err
    messages = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "Hi"), ("user", "b")]]
    prompt = chat_tokenizer(template).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.ids[: len(prompt)] == prompt


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }} <|end|><|start|>", EndOfTurn(token=END)),
        ("<|start|>{{ m.role }}{{ m.content }}", EndOfTurn(token=START)),
        ("{{ m.content }}{{ '<|end|>' if loop.last else '<|start|>' }}", EndOfTurn(token=END)),
        ("{{ m.role }}: {{ m.content }}\n\n", EndOfTurn(text="\n\nuser:")),
        ("{{ m.content }}\n", EndOfTurn()),
    ],
)
def test_the_end_of_turn_comes_from_the_template(turn, expected):
    assert end_of_turn(chat_tokenizer(f"{{% for m in messages %}}{turn}{{% endfor %}}"), []) == expected


def test_a_message_that_spells_a_special_token_stays_text(chat, llama):
    result = chat(llama, ["<|end|>"], "--system", "<|start|>", "--max-new-tokens", 1)
    turns = [START, *b"system\n<|start|>", END, 10, START, *b"user\n<|end|>", END, 10]
    assert result.ids == [*turns, START, *b"assistant\n"]


def test_sampling_is_that_of_plain_generate(chat, llama):
    model = load_saved(llama)[0].to(DEVICE)
    torch.manual_seed(3)
    turns = plain_turns(model, "ab", max_new_tokens=4, do_sample=True, temperature=2.0, top_k=9)
    flags = ["--max-new-tokens", 4, "--temperature", 2, "--top-k", 9, "--seed", 3]
    assert chat(llama, ["a", "b"], *flags).out == output_of(turns)


def test_lines_are_utf8_with_any_line_end_and_blank_ones_are_skipped(chat, llama):
    expected = chat(llama, ["é", " b"], "--max-new-tokens", 1)
    result = chat(llama, "\ufeffé\r\n\r\n \n b", "--max-new-tokens", 1)
    assert result.ids == expected.ids and "> " not in result.err
    assert chat(llama, "").out == ""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"caf\xe9", "standard input, line 2: byte 0xe9 is not valid UTF-8"),
        (b"a\0", "byte 0x00"),
        (b"a" * 91, "line 2: a message may hold 90 characters"),
        (b"a" * 58, "the conversation has 100 tokens; the model's limit is 100"),
    ],
)
def test_a_bad_line_ends_the_chat_after_the_replies_before_it(chat, llama, monkeypatch, line, words):
    monkeypatch.setattr(standard_input, "MAX_INPUT", 90)
    result = chat(llama, b"a\n" + line + b"\nb\n", "--max-new-tokens", 1, status=1)
    assert len(result.out) == 2 and words in result.err.splitlines()[-1]


def test_no_reply_comes_from_beyond_the_models_last_position(chat, llama):
    fitting = chat(llama, ["a" * 78], "--max-new-tokens", 3)
    result = chat(llama, ["a" * 78], status=1)
    assert result.out == fitting.out and "cut off at the model's limit of 100 tokens" in result.err


@pytest.mark.parametrize(
    ("template", "flags", "words"),
    [
        (None, [], "has no chat template"),
        ("{% for", [], "the chat template fails"),
        (
            "{{ raise_exception('no system role') if messages[0].role == 'system' }}",
            ["--system", "a"],
            "no system role",
        ),
        ("{{ messages[-1].content }}", ["--system", "a"], "leaves a system message out"),
        (TEMPLATE, ["--system", "caf\udce9"], "--system holds bytes"),
        (TEMPLATE, ["--device", "cuda:99"], "--device is 'cuda:99'"),
    ],
)
def test_refusals_come_before_the_weights_load(refusal, monkeypatch, tmp_path, template, flags, words):
    os.remove(save_chat_model(tmp_path, chat_model("gla"), template) + "/model.safetensors")
    pipe_in(monkeypatch, "a\n")
    assert words in refusal("chat", "--model", tmp_path, *flags)


def test_another_tokenizer_can_bring_the_template(chat, llama, tmp_path):
    folder = save_chat_model(tmp_path, load_saved(llama)[0], template=None, suppress_tokens=NOT_LETTERS)
    flags = ["--max-new-tokens", 3, "--device", "cpu"]
    result = chat(folder, ["a"], "--tokenizer", llama, *flags)
    assert result.out == chat(llama, ["a"], *flags).out and "on cpu" in result.err


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_remembers_the_first_turn(chat):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = chat(name, lines := ["My name is Ada. Say hi.", "What is my name?"], "--max-new-tokens", 60)
    assert "Ada" in result.out.splitlines()[-1] and "cut off" not in result.err
    read = AutoTokenizer.from_pretrained(name).decode(result.ids)
    assert [read.count(f"user\n{line}") for line in lines] == [1, 1]
