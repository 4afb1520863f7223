"""Small templates with the habits of well-known ones, on a tokenizer of bytes whose ids can be read back."""

from fla_layers.cli.data.byte_tokenizer import byte_tokenizer

CHATML = """\
{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Trims contents, prints a tool's result as JSON, and ends a call with a token of its own.
LLAMA = """\
{{ '<|begin|>' }}{% if tools %}{{ '<|head|>system<|/head|>\\n\\n' + tools | tojson + '<|eot|>' }}{% endif %}
{% for m in messages %}{{ '<|head|>' + m.role + '<|/head|>\\n\\n' }}{% if 'tool_calls' in m %}
{{ m.tool_calls[0].function | tojson + '<|eom|>' }}{% elif m.role == 'tool' %}
{{ m.content | tojson + '<|eot|>' }}{% else %}
{{ m.content | trim + '<|eot|>' }}{% endif %}{% endfor %}
{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\\n\\n' }}{% endif %}"""

# Renames the assistant, puts the system prompt into the first user turn, and takes contents in parts.
GEMMA = """\
{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{{ '<|begin|>' }}{% for m in messages[1 if system else 0:] %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
{{ '<start>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + (system if loop.first else '') }}\
{% for part in ([{'text': m.content}] if m.content is string else m.content) %}{{ part.text | trim }}{% endfor %}
{{ '<end>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<start>model\\n' }}{% endif %}"""

# Drops the thinking before the user's last turn, and gives the last answer a think block even if it has none.
QWEN = """\
{% set last = namespace(user=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{% for m in messages %}{% if m.role == 'assistant' %}
{% set parts = (m.content or '').split('</think>') %}
{% set thought = (m.reasoning_content or parts[:-1] | join).replace('<think>', '').strip() %}
{{ '<|im_start|>assistant\\n' }}{% if loop.index0 > last.user and (loop.last or thought) %}
{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}
{{ parts[-1].lstrip('\\n') }}{% for call in m.tool_calls %}
{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
{% elif m.role == 'tool' %}{{ '<|im_start|>user\\n<result>' + m.content + '</result>' }}{% else %}
{{ '<|im_start|>' + m.role + '\\n' + m.content }}{% endif %}
{{ '<|im_end|>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|begin|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>", "<start>", "<end>"]


def chat_tokenizer(template=CHATML):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def chat(*contents, system=None):
    """The user and the assistant in turn."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns
