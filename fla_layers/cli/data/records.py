"""What a record holds, going by its columns: text, ids or a chat. Checks all that needs no tokenizer."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, TypeGuard

from fla_layers.cli.data import formats
from fla_layers.cli.data.formats import RecordError

IGNORED = -100
# The columns that make a record of each kind, and those that it may have too. The first kind that fits decides.
KINDS = {("input_ids",): ("labels", "attention_mask"), ("messages",): ("tools",), ("prompt", "completion"): ("tools",)}
# Other trainers obey these, so passing over them would score other tokens than the data's author meant.
REFUSED_COLUMNS = {
    **dict.fromkeys(
        ["completion_mask", "assistant_masks", "loss_mask"], "replace it by 'labels', with -100 for its zeros"
    ),
    "seq_lengths": "save each of the packed sequences as a record of its own",
    "chat_template_kwargs": "apply the template yourself, and save only 'input_ids' and 'labels'",
}
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class IdRecord(NamedTuple):
    place: str  # its file and line, for errors
    ids: list[int]
    labels: list[int]  # the first is IGNORED, as nothing comes before it


class ChatRecord(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    scored: list[int]  # which of the messages


Record = IdRecord | ChatRecord


def choose_columns(columns: Sequence[str], text_column: str | None) -> dict[str, str]:
    """The columns to read, by our names for them. `text_column` is the flag's value."""
    if text_column is None and not formats.matching_columns(columns, "text"):
        names = [*(name for needed, optional in KINDS.items() for name in needed + optional), *REFUSED_COLUMNS]
        found = {name: matches for name in names if (matches := formats.matching_columns(columns, name))}
        if any(found.keys() >= set(needed) for needed in KINDS):
            for name, matches in found.items():
                if len(matches) > 1:
                    raise RecordError(f"several columns that could be {name!r}, {matches}; rename all but one")
            return {name: matches[0] for name, matches in found.items()}
    return {"text": formats.choose_column(columns, "text" if text_column is None else text_column)}


def read_record(row: Mapping[str, Any], columns: Mapping[str, str], place: str) -> str | Record:
    """Takes the result of `choose_columns`. A row with nothing in it gives blank text."""
    if "text" in columns:
        return formats.checked_text(row[columns["text"]], columns["text"])
    values = {name: row[column] for name, column in columns.items() if row[column] is not None}
    if all(isinstance(value, str) and not value.strip() for value in values.values()):
        return ""
    for name, advice in REFUSED_COLUMNS.items():
        if values.get(name):
            raise RecordError(f"{name!r} is not supported; {advice}")
    if "input_ids" in values:
        return _id_record(values, place)
    if "messages" in values:
        return _chat_record([], _messages(values["messages"], "messages"), values.get("tools"), place)
    if values.keys() >= {"prompt", "completion"}:
        prompt, completion = (
            _messages(
                [{"role": role, "content": values[name]}] if isinstance(values[name], str) else values[name], name
            )
            for name, role in [("prompt", "user"), ("completion", "assistant")]
        )
        return _chat_record(prompt, completion, values.get("tools"), place)
    null = next(name for needed in KINDS for name in needed if name in columns.keys() - values.keys())
    raise RecordError(f"{null!r} is null")


def _id_record(values: Mapping[str, Any], place: str) -> IdRecord:
    ids = _integers(values["input_ids"], "input_ids")
    labels, mask = (
        _integers(values[name], name) if name in values else default
        for name, default in [("labels", ids), ("attention_mask", [1] * len(ids))]
    )
    for name, each in [("labels", labels), ("attention_mask", mask)]:
        if len(each) != len(ids):
            raise RecordError(f"{name!r} has length {len(each):,} and 'input_ids' {len(ids):,}; they must be equal")
    if other := set(mask) - {0, 1}:
        raise RecordError(f"'attention_mask' holds {min(other)}, expected 0 or 1")
    start = mask.index(1) if 1 in mask else 0
    unpadded = slice(start, start + sum(mask))
    if 0 in mask[unpadded]:
        raise RecordError("'attention_mask' has zeros between its ones; only padding at either end can be left out")
    ids, labels = ids[unpadded], labels[unpadded]
    if min(ids, default=0) < 0:
        raise RecordError(f"'input_ids' holds {min(ids)}, and no id is negative")
    if (lowest := min(set(labels) - {IGNORED}, default=0)) < 0:
        raise RecordError(f"'labels' holds {lowest}; a label is an id, or {IGNORED} where nothing is scored")
    if set(labels[1:]) <= {IGNORED}:
        raise RecordError(f"nothing to score: that takes a label other than {IGNORED} after the first id")
    return IdRecord(place, ids, [IGNORED, *labels[1:]])


def _integers(value: object, column: str) -> list[int]:
    if not isinstance(value, list):
        raise RecordError(f"{column!r} holds {value!r:.40}, not a list of integers")
    if set(map(type, value)) - {int}:  # to isinstance, a bool is an int
        odd_one = next(each for each in value if type(each) is not int)
        raise RecordError(f"{column!r} holds {odd_one!r:.40}, not an integer")
    return value


def _chat_record(prompt: list[dict[str, Any]], rest: list[dict[str, Any]], tools: Any, place: str) -> ChatRecord:
    messages = prompt + rest
    scored = [
        number
        for number, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not scored:
        raise RecordError(f"nothing to score: the {'completion' if prompt else 'chat'} has no turn of the assistant's")
    for number in scored:
        if not text_of(messages[number]).strip() and not messages[number].get("tool_calls"):
            raise RecordError(f"message {number + 1}, the assistant's, is empty")
    whole = json.dumps([messages, _tools(tools)], ensure_ascii=False, default=_as_json)
    messages, tools = json.loads(formats.checked_text(whole, "the chat"))
    return ChatRecord(place, messages, tools, scored)


def _messages(value: object, column: str) -> list[dict[str, Any]]:
    if not _is_list_of_objects(value) or not value:
        raise RecordError(f"{column!r} holds {value!r:.40}, not a list of messages with 'role' and 'content'")
    # A template may print a null, or take it for a tool call.
    messages = [{name: each for name, each in message.items() if each is not None} for message in value]
    for number, message in enumerate(messages, 1):
        if fault := _fault_in(message):
            raise RecordError(f"message {number} of {column!r} {fault}")
    return messages


def _fault_in(message: Mapping[str, Any]) -> str | None:
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        return f"needs 'role' and 'content', and has {list(message)!s:.200}"
    if message["role"] not in ROLES:  # a misspelt assistant would go unscored
        return f"has the role {message['role']!r:.40}, expected one of {', '.join(ROLES)}"
    content = message.get("content", "")
    is_parts = _is_list_of_objects(content) and all(isinstance(part.get("text"), str) for part in content)
    if not isinstance(content, str) and not is_parts:
        return f"has the content {content!r:.40}, not text"
    if not _is_list_of_objects(calls := message.get("tool_calls", [])) or not all(map(tool_name, calls)):
        return f"has the 'tool_calls' {calls!r:.40}, not a list of calls that name a function"
    if message.get("weight", 1) not in (0, 1):
        return f"has the weight {message['weight']!r:.40}, expected 0 or 1"
    return None


def _tools(value: Any) -> list[dict[str, Any]] | None:
    tools = value
    if isinstance(value, str):  # as tables hold them, since their schemas differ
        with suppress(ValueError):
            tools = json.loads(value.strip() or "null")
    if tools is not None and not _is_list_of_objects(tools):
        raise RecordError(f"'tools' holds {value!r:.40}, not a list of JSON schemas")
    return tools or None


def _as_json(value: object) -> float | str:
    """ijson reads 0.5 as a Decimal, and Arrow a date as one, which no template can print."""
    return float(value) if isinstance(value, Decimal) else str(value)


def _is_list_of_objects(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def tool_name(call: Mapping[str, Any]) -> str:
    """Blank if the call has none."""
    function = call.get("function", call)
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""
