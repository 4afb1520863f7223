"""Tiny chat models, and plain `generate` on the whole conversation as their oracle."""

import io
import sys
from itertools import pairwise

import torch
from transformers import GenerationConfig

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer
from tests.integrations.support import stock_model
from tests.models.shared_prefix.support import llama_style
from tests.models.support import HYBRID, make_model

START, END, VOCAB_SIZE = 257, 258, 259
NOT_LETTERS = [token for token in range(VOCAB_SIZE) if not ord("a") <= token <= ord("z")]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
OURS = {"gla": ["gla"], "hybrid": HYBRID}


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def chat_model(name, **options):
    options = {"vocab_size": VOCAB_SIZE, "pad_token_id": 256} | options
    if name in OURS:
        return make_model(torch.float32, mixers=OURS[name], **options)
    return llama_style(name, **options) if name == "bloom" else stock_model(name, **options)


def save_chat_model(folder, model, template=TEMPLATE, **generation_options):
    model.generation_config = GenerationConfig(pad_token_id=256, **generation_options)
    model.save_pretrained(folder)
    chat_tokenizer(template).save_pretrained(folder)
    return str(folder)


def reciting(*tokens):
    """Generation options under which each of the tokens is followed by the next."""
    return {"sequence_bias": [[[*pair], 1000.0] for pair in pairwise(tokens)]}


def plain_turns(model, lines, template=TEMPLATE, system=(), **options):
    """For each line, the prompt's ids and the reply."""
    tokenizer, turns = chat_tokenizer(template), []
    messages = [{"role": "system", "content": text} for text in system]
    for line in lines:
        messages.append({"role": "user", "content": line})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), eos_token_id=[256, END], **options)
        prompt = inputs.input_ids[0].tolist()
        reply = tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        turns.append((prompt, reply))
    return turns


def pipe_in(monkeypatch, content):
    data = content if isinstance(content, bytes) else content.encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii", newline="\n"))
