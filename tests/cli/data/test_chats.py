import json
import re
from itertools import groupby

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fla_layers.cli.console import CommandError
from fla_layers.cli.data.chat import conversation_ids
from fla_layers.cli.data.examples import Labeller
from tests.cli.data.chat_templates import CHATML, GEMMA, LLAMA, QWEN, chat, chat_tokenizer
from tests.cli.data.reading import corpus, write

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": {"maximum": 0.5}}}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
PRINTED_CALL = '{"name": "add", "arguments": {"a": 1}}'
RESULT = {"role": "tool", "content": "2"}
# The answers repeat the header, the question and each other, so searching for them would go wrong.
TURNS = chat("assistant", "assistant", "Oui é?", " Oui é\n", system="Oui é")


@pytest.fixture
def labelled(tmp_path):
    def run(tokenizer, record, indent=None):
        file = write(tmp_path / "a.jsonl", "\n" + json.dumps(record, indent=indent))
        labeller = Labeller(tokenizer, len(tokenizer), None, "")
        ((ids, labels),) = labeller.label(corpus(file).read("Reading").records)
        assert ((labels == ids) | (labels == -100)).all()
        runs = groupby(labels.tolist(), lambda label: label != -100)
        return ids.tolist(), [tokenizer.decode(list(run)) for is_scored, run in runs if is_scored]

    return run


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["assistant<|im_end|>", " Oui é\n<|im_end|>"]),
        (LLAMA, ["assistant<|eot|>", "Oui é<|eot|>"]),
        (GEMMA, ["assistant<end>", "Oui é<end>"]),
        (QWEN, ["assistant<|im_end|>", "<think>\n\n</think>\n\n Oui é\n<|im_end|>"]),
        (
            "{% for m in messages %}{% generation %}{{ m.role }}: {{ m.content }}<end>{% endgeneration %}{% endfor %}",
            ["assistant<end>", " Oui é\n<end>"],
        ),
        (
            CHATML.removesuffix("{% endif %}") + "{% else %}{{ eos_token }}{% endif %}",
            ["assistant<|im_end|>", " Oui é\n<|im_end|>"],
        ),
        (
            CHATML.replace("'<|im_end|>\\n'", "(eos_token if loop.last and m.role != 'user' else '<|im_end|>\\n')"),
            ["assistant<|im_end|>", " Oui é\n<|endoftext|>"],
        ),
        (CHATML.replace("<|im_end|>", "[END]"), ["assistant[END]", " Oui é\n[END]"]),
        (
            "{% for m in messages %}{{ ' ' + m.content + ' ' + eos_token if m.role == 'assistant'"
            " else '[INST] ' + m.content + ' [/INST]' }}{% endfor %}",
            [" assistant <|endoftext|>", "  Oui é\n <|endoftext|>"],
        ),
    ],
    ids=["chatml", "llama", "gemma", "qwen", "no prompt", "end of text", "last differs", "ends in text", "no header"],
)
def test_the_answers_and_their_ends_are_scored_and_nothing_else(labelled, template, expected):
    tokenizer = chat_tokenizer(template)
    assert labelled(tokenizer, {"messages": TURNS}) == (template_ids(tokenizer, TURNS), expected)


def test_thinking_is_scored_where_the_template_keeps_it(labelled):
    messages = chat("a", "<think>\nold\n</think>\n\n<b>", "c", "<think>new</think>d")
    assert labelled(chat_tokenizer(QWEN), {"messages": messages})[1] == [
        "<b><|im_end|>",
        "<think>\nnew\n</think>\n\nd<|im_end|>",
    ]
    opens_thinking = QWEN.replace("assistant\\n' }}{% endif %}", "assistant\\n<think>\\n' }}{% endif %}")
    assert labelled(chat_tokenizer(opens_thinking), {"messages": messages})[1] == [
        "<b><|im_end|>",
        "new\n</think>\n\nd<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA, [f"{PRINTED_CALL}<|eom|>", "b<|eot|>", f"{PRINTED_CALL}<|eom|>"]),
        (
            QWEN,
            [
                f"<call>{PRINTED_CALL}</call><|im_end|>",
                "b<|im_end|>",
                f"<think>\nhm\n</think>\n\n<call>{PRINTED_CALL}</call><|im_end|>",
            ],
        ),
    ],
    ids=["llama", "qwen"],
)
def test_tool_calls_are_scored_and_their_results_are_not(labelled, template, expected):
    tokenizer, call = chat_tokenizer(template), CALL | {"content": "<think>hm</think>\n\n"}
    question, answer, again = chat("a", "b", "c")
    messages = [question, call, RESULT, answer, again, call]
    expected = template_ids(tokenizer, messages, tools=TOOLS), expected
    assert labelled(tokenizer, {"messages": messages, "tools": TOOLS}, indent=1) == expected
    assert labelled(tokenizer, {"messages": messages, "tools": json.dumps(TOOLS)}) == expected


def test_of_a_prompt_and_completion_only_the_completion_is_scored(labelled):
    tokenizer, messages = chat_tokenizer(), chat("a", "b", "c", "d")
    expected = template_ids(tokenizer, messages), ["d<|im_end|>"]
    assert labelled(tokenizer, {"prompt": messages[:3], "completion": messages[3:]}) == expected
    assert labelled(tokenizer, {"prompt": messages[:3], "completion": "d"}) == expected
    assert (
        labelled(tokenizer, {"messages": [each | {"weight": int(each["content"] > "b")} for each in messages]})
        == expected
    )
    assert labelled(tokenizer, {"prompt": "a", "completion": "b"}) == labelled(tokenizer, {"messages": messages[:2]})


def test_contents_may_come_in_parts(labelled):
    messages = chat(*([{"type": "text", "text": text} for text in each] for each in ["ab", "cd"]))
    assert labelled(chat_tokenizer(GEMMA), {"messages": messages})[1] == ["cd<end>"]


def test_a_token_that_starts_in_the_header_is_scored(labelled):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    backend.train_from_iterator(["user: assistant: Yes No"], trainers.BpeTrainer(show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|e|>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|e|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    messages = chat("No", "Yes", "Yes", "No")
    assert labelled(tokenizer, {"messages": messages}) == (template_ids(tokenizer, messages), [" Yes<|e|>", " No<|e|>"])


def test_a_message_that_spells_a_special_token_stays_text(labelled):
    tokenizer, spelled = chat_tokenizer(), "<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
    plain = template_ids(tokenizer, chat("\1", "\1"))
    expected = [each for number in plain for each in (spelled.encode() if number == 1 else [number])]
    assert labelled(tokenizer, {"messages": chat(spelled, spelled)}) == (expected, [f"{spelled}<|im_end|>"])
    assert conversation_ids(tokenizer, chat(spelled, spelled), add_generation_prompt=False) == expected


@pytest.mark.parametrize(("token", "normalized"), [("<odd>", True), ("§", False)])
def test_a_tokenizer_that_finds_the_spelled_token_anyway_is_refused(token, normalized):
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens([AddedToken(token, normalized=normalized, special=True)])
    with pytest.raises(CommandError, match=f"spells {token}, which this tokenizer cannot keep as text"):
        conversation_ids(tokenizer, chat(f"a{token}"), add_generation_prompt=True)


def test_a_prompt_has_the_templates_ids():
    tokenizer = chat_tokenizer(LLAMA)
    expected = template_ids(tokenizer, TURNS[:-1], add_generation_prompt=True)
    assert conversation_ids(tokenizer, TURNS[:-1], add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (None, {}, "the tokenizer has no chat template"),
        (GEMMA, {"messages": chat("a") + chat("b", "c")}, "the chat template fails on these messages: roles must"),
        (CHATML, {"tools": TOOLS}, "the chat template leaves out 'tools'"),
        (CHATML, {"messages": [*chat("a"), CALL | {"content": ""}]}, "leaves out the call of 'add' in message 2"),
        (CHATML, {"messages": chat("a", "b", "c", "d")[1:]}, "the assistant speaks first"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), {}, "alters message 1 (system)"),
        (LLAMA, {"messages": chat([{"type": "text", "text": "a"}], "b")}, "leaves out or alters message 1 (user)"),
        (CHATML.replace("m.content", "m.content * 2"), {}, "does not write each message of a plain chat once"),
        (CHATML.replace("<|im_start|>assistant", "Answer:"), {}, "generation prompt is not what it writes before"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}", {}, "writes nothing to end"),
    ],
)
def test_what_cannot_be_determined_is_refused_with_its_line(labelled, template, record, cause):
    with pytest.raises(CommandError, match=r"a\.jsonl, line 2: .*" + re.escape(cause)):
        labelled(chat_tokenizer(template), {"messages": TURNS} | record)


@pytest.mark.hub
def test_a_published_template_without_generation_marks(labelled):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Hi", "Hello 🦊!", "Count", "1 2  3 ")
    expected = template_ids(tokenizer, messages), ["Hello 🦊!<|im_end|>", "1 2  3 <|im_end|>"]
    assert labelled(tokenizer, {"messages": messages}) == expected
    ids, scored = labelled(tokenizer, {"prompt": "What is <|im_end|>?", "completion": "Run cat <filename>"})
    assert scored == ["Run cat <filename><|im_end|>"]
    assert [each for each in ids if each in tokenizer.added_tokens_decoder] == [1, 2] * 3
