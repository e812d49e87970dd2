"""Conversations, as chat APIs and ShareGPT save them in JSON."""

from typing import Any

from halfproof.data.columns import plain
from halfproof.data.examples import Chat
from halfproof.data.jsonl import has_surrogate, records_in
from halfproof.data.source import Source

_KEYS = ("messages", "conversation", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def holds_chats(source: Source) -> bool:
    if source.format != "jsonl" or source.options.text_column is not None:
        return False
    line, record = next(records_in(source), (1, []))
    if {"role", "content"} <= dict(record).keys():  # or each would be read as a bare text
        raise source.error(line, 'put each conversation in an object, as {"messages": [...]}.')
    return any(plain(key) in _KEYS and isinstance(value, list) for key, value in record)


def read_chats(source: Source) -> list[Chat]:
    chats = []
    for line, record in records_in(source):
        fields = {plain(key): _as_json(value) for key, value in record}
        found = [fields[key] for key in _KEYS if key in fields]
        if len(found) != 1 or not isinstance(found[0], list):
            raise source.error(line, 'expected one list of "messages".')
        messages = [_message(source, line, each) for each in found[0]]
        if not any(message["role"] == "user" for message in messages):
            raise source.error(line, "no message is the user's, so there is nothing to answer.")
        chats.append(Chat(messages, fields.get("tools") or None, source.path, line))
    return chats


def _message(source: Source, line: int, message: Any) -> dict[str, Any]:
    match message:
        case {"from": str(role), "value": content}:
            message = {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    match message:
        case {"role": str(), "content": list(parts)} if all(map(_is_text, parts)):
            message = message | {"content": "".join(part["text"] for part in parts)}
        case {"role": str(), "tool_calls": list()} if not message.get("content"):
            message = message | {"content": ""}
    match message:
        case {"role": str(role), "content": str(content)} if not has_surrogate(content):
            return {**message, "role": role.strip().lower()}
    raise source.error(line, 'each message needs a "role", and a "content" that is text.')


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _as_json(value: Any) -> Any:
    """A record's objects are tuples of pairs."""
    if isinstance(value, tuple):
        return {key: _as_json(each) for key, each in value}
    return list(map(_as_json, value)) if isinstance(value, list) else value
