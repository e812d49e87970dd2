"""Reads conversations saved by chat APIs, ShareGPT or MT-Bench, ready for a chat template."""

import json
from typing import Any

from halfproof.data.columns import ColumnRole, normalize_name
from halfproof.data.examples import Chat
from halfproof.data.json_records import has_surrogate, holds_json, scalars_in, with_dicts
from halfproof.data.source import Source
from halfproof.data.table import Table, read_table
from halfproof.data.text_columns import holds_turns, text_columns, turns_in

_CHAT = ColumnRole(
    "conversation",
    "--text-column",
    names=("turns", "prompt"),
    preferred=("messages", "conversation", "conversations"),
)
# Chat templates know only the names on the right.
_SPEAKERS = {"human": "user", "gpt": "assistant", "developer": "system", "function": "tool"}


def holds_chats(source: Source, has_template: bool = True) -> bool:
    """Whether the file has a conversation in each record.

    MT-Bench's turns are chats to a model that has a chat template, and texts to any other.
    """
    if not holds_json(source):
        return False
    table = read_table(source)
    chosen = source.options.text_column
    # A file with a message on each line would otherwise be read as unrelated texts.
    if chosen is None and {"role", "content"} <= set(table.header):
        raise table.error('put each conversation in an object, as {"messages": [...]}.')
    index = table.find(_CHAT, chosen)
    if index is None or not isinstance(table.columns[index][0], list):
        return False
    return has_template or not holds_turns(table, index)


def read_chats(source: Source) -> list[Chat]:
    table = read_table(source)
    index = table.require(_CHAT, source.options.text_column)
    columns = {normalize_name(name): column for column, name in enumerate(table.header)}
    if source.options.text_column is None:
        _refuse_other_texts(table, index, besides=[columns.get("system"), columns.get("tools")])
    slices = table.slices()
    if holds_turns(table, index):
        # The file has no answers to put between the turns, so each is asked by itself.
        return [
            Chat([{"role": "user", "content": turn}], None, source.path, line, slice=name)
            for (line, turns), name in zip(turns_in(table, index), slices, strict=True)
            for turn in turns
        ]
    chats = []
    for row, line in enumerate(table.lines):
        try:
            fields = {
                name: with_dicts(table.columns[column][row]) for name, column in columns.items()
            }
            messages = _messages(with_dicts(table.columns[index][row]), fields.get("system"))
            tools = _parsed(fields.get("tools") or None, "the tools")
        except (ValueError, RecursionError) as error:
            raise source.error(line, str(error)) from None
        chats.append(Chat(messages, tools or None, source.path, line, slice=slices[row]))
    return chats


def _refuse_other_texts(table: Table, index: int, besides: list[int | None]) -> None:
    """Raises if another column has text that the model would never see.

    Many data sets have a `prompt` that only repeats a message. Leaving that out loses nothing.
    """
    for other in text_columns(table, besides=[index, *besides]):
        for chat, value in zip(table.columns[index], table.columns[other], strict=True):
            if isinstance(value, str) and value.strip() in map(_stripped, scalars_in(chat)):
                continue
            if value:
                raise table.error(
                    f"{table.name(index)} and {table.name(other)} hold texts. Give the one that "
                    "the model reads as --text-column."
                )


def _stripped(value: Any) -> str:
    return str(value).strip()


def _messages(given: Any, system: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list):
        raise ValueError('the conversation must be a list of "messages".')
    messages = list(map(_message, given))
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("no message is the user's, so there is nothing to answer.")
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}))
    return messages


def _message(given: Any) -> dict[str, Any]:
    match given:
        case {"from": str(role), "value": content}:
            message = {"content": content}
        case {"role": str(role)}:
            # SDKs save every unused field as null, and templates ask only whether it is there.
            message = {key: value for key, value in given.items() if value not in (None, [])}
        case _:
            raise ValueError('each message needs a "role", and a "content" that is text.')
    role = role.strip().lower()
    message["role"] = _SPEAKERS.get(role, role)
    if "function_call" in message:  # the API's older form
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if "tool_calls" in message:
        if not isinstance(message["tool_calls"], list):
            raise ValueError('expected a list of "tool_calls".')
        message["tool_calls"] = list(map(_tool_call, message["tool_calls"]))
    message["content"] = _content(message)
    if has_surrogate(json.dumps(message, ensure_ascii=False)):
        raise ValueError("a message holds half of a UTF-16 surrogate pair.")
    return message


def _content(message: dict[str, Any]) -> str:
    content = message.get("content", message.get("refusal"))
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return " ".join(part["text"] for part in content)  # as `transformers serve` joins them
    if content is None and ("tool_calls" in message or message["role"] == "tool"):
        return ""
    if message["role"] == "tool":  # a result that was saved as JSON, and is sent as its text
        return json.dumps(content, ensure_ascii=False)
    raise ValueError('each message needs a "role", and a "content" that is text.')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _tool_call(call: Any) -> Any:
    """Parses a call's arguments. APIs send them as a string, but templates expect an object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            parsed = _parsed(arguments or "{}", "a tool call's arguments")
            return call | {"function": function | {"arguments": parsed}}
    return call


def _parsed(value: Any, noun: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{noun} are not valid JSON ({error}).") from None
