"""Works out what a file holds, and the keys that read it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenblend.documents.conversations import KWARGS_FIELD, SYSTEM_FIELDS
from tokenblend.documents.findings import prompt_template
from tokenblend.documents.lookalikes import CONVERSATION_FIELDS, JSON_MESSAGES, PYTHON_MESSAGES
from tokenblend.errors import DataError
from tokenblend.formats import llmc
from tokenblend.sources.extensions import extension_of
from tokenblend.sources.files import InputFile, read_range
from tokenblend.sources.opening import open_input
from tokenblend.sources.segments import MAX_RECORD_BYTES
from tokenblend.tools.init.first_records import first_lines, first_records
from tokenblend.tools.init.found import Kind
from tokenblend.wording import some_of

# Each in the order of preference.
_TEXT_NAMES = ("text", "content", "raw_content", "document", "body", "article", "code", "story")
_PROMPT_NAMES = ("instruction", "prompt", "question", "problem", "query", "input", "inputs")
_RESPONSE_NAMES = ("output", "response", "completion", "chosen", "solution", "answer", "target", "targets")
_MOST_NAME_WORDS = 5
_ONE_DOCUMENT_BYTES = 64 << 10
_MANY_FILES = 50

Columns = dict[str, list[Any]]
"""Each field's values that are not empty."""


@dataclass(frozen=True)
class Shape:
    """Files of equal shape can be one source."""

    kind: Kind
    keys: tuple[tuple[str, str], ...] = ()
    is_plain_text: bool = False
    fields: tuple[str, ...] = field(default=(), compare=False)
    """Those that `keys` do not name."""
    prompt_parts: tuple[str, ...] = field(default=(), compare=False)
    """The fields that belong to the prompt too. One file may use them and the next not."""
    note: str | None = field(default=None, compare=False)


def shape_of(file: InputFile) -> Shape:
    """Raises a DataError that says why the file cannot be a source."""
    if extension_of(file.name) == "bin":
        with open_input(file) as stream:
            head = read_range(stream, 0, llmc.HEADER_BYTES)
        if not llmc.is_shard(head):
            raise DataError("a .bin needs an llm.c header, or Megatron's .idx beside it")
        is_gpt2 = llmc.parse_header(file.shown, head, file.size_bytes)[0] == llmc.VARIANTS["gpt2"]
        return Shape("tokens", (("format", "llmc"), *(() if is_gpt2 else (("tokenized_with", ""),))))
    if (records := first_records(file)) is None:
        return Shape("text", is_plain_text=True)
    if len(records) == 1 and (key := _list_of_records(records[0])):
        return _shape_of_records(first_records(file, key) or [], {"records_field": key})
    return _shape_of_records(records, {})


def entry_keys(shapes: list[Shape], files: list[InputFile]) -> tuple[dict[str, Any], list[str]]:
    """Give the keys that read files of equal shape, and the fields that they leave unread."""
    shape, keys = shapes[0], dict(shapes[0].keys)
    if shape.is_plain_text:
        keys["text_unit"] = _text_unit(files)
    parts = [name for name in ("history", "context", "input") if any(name in one.prompt_parts for one in shapes)]
    if parts:
        keys = {"prompt_template": prompt_template(keys.pop("prompt_field"), *parts), **keys}
    return keys, list(dict.fromkeys(name for one in shapes for name in one.fields if name not in parts))


def _text_unit(files: list[InputFile]) -> str:
    """Take many files, or short ones, for a document each. A few long ones hold many."""
    largest = max(files, key=lambda file: file.size_bytes)
    if largest.size_bytes <= (MAX_RECORD_BYTES // 16 if len(files) >= _MANY_FILES else _ONE_DOCUMENT_BYTES):
        return "file"
    return "line" if all(map(str.strip, first_lines(largest))) else "paragraph"


def _list_of_records(record: dict[str, Any]) -> str | None:
    """Name the list of a file like {"data": [...]}."""
    columns = _columns([record])
    if _named(columns, (*_TEXT_NAMES, *_PROMPT_NAMES), _is_text) or any(map(_is_chat, columns.values())):
        return None
    lists = {name: len(one) for name, [one] in columns.items() if isinstance(one, list) and isinstance(one[0], dict)}
    return max(lists, key=lists.__getitem__, default=None)


def _shape_of_records(records: list[dict[str, Any]], keys: dict[str, str]) -> Shape:
    present = _columns(records)
    columns = {name: values for name, values in present.items() if 2 * len(values) >= len(records)} or present
    prompt = _named(columns, _PROMPT_NAMES, lambda values: _is_text(values) or _is_chat(values))
    response = _named(
        columns, _RESPONSE_NAMES, lambda values: _is_text(values) or _is_chat(values) or _is_number(values)
    )
    kind: Kind
    parts, note = [], None
    if content := _named(columns, CONVERSATION_FIELDS, _is_chat):
        kind = "chat"
    elif prompt and response:
        kind = "alpaca" if prompt.lower() == "instruction" else "pairs"
        kind = "chat" if _is_chat(columns[prompt]) or _is_chat(columns[response]) else kind
        if kind != "chat":
            parts = [name for name in ("context", "input") if name != prompt and _is_text(present.get(name, []))]
            parts += ["history"] if _mostly(present.get("history", []), _is_list_of_pairs) else []
    elif content := _named(columns, _TEXT_NAMES, _is_text):
        kind = "text"
    elif content := next((name for name, values in columns.items() if _is_chat(values)), None):
        kind = "chat"
    else:
        kind, content = "text", _longest_text(columns)
        note = f"No field has a usual name, so `{content}` was taken: it holds the longest texts."
    read = {"content_field": content} if content else {"prompt_field": prompt or "", "response_field": response or ""}
    beside = (*SYSTEM_FIELDS, "tools", KWARGS_FIELD) if kind != "text" else ()
    unread = [name for name in present if name not in (*read.values(), *beside)]
    return Shape(kind, tuple((keys | read).items()), fields=tuple(unread), prompt_parts=tuple(parts), note=note)


def _columns(records: list[dict[str, Any]]) -> Columns:
    """Collect the fields, and those of objects one level down."""
    columns: Columns = {}
    for record in records:
        for outer, value in record.items():
            inner = {f"{outer}.{key}": one for key, one in value.items()} if isinstance(value, dict) else {outer: value}
            for name, one in inner.items():
                if one not in (None, "", []):
                    columns.setdefault(name, []).append(one)
    return columns


def _named(columns: Columns, names: Iterable[str], fits: Callable[[list[Any]], bool]) -> str | None:
    matches = (
        column for name in names for column, values in columns.items() if column.lower() == name and fits(values)
    )
    return next(matches, None)


def _longest_text(columns: Columns) -> str:
    texts = {name: values for name, values in columns.items() if _is_text(values)}
    if not (prose := [name for name, values in texts.items() if _mostly(values, _has_words)]):
        raise DataError(f"no field holds texts or messages. Its fields are: {some_of(columns, 12) or 'none'}")
    longest = max(prose, key=lambda name: sum(len(str(value)) for value in texts[name]))
    if len(longest.split()) > _MOST_NAME_WORDS:
        raise DataError("its first row looks like data. Add a header row that names the columns")
    if _mostly(texts[longest], lambda value: bool(PYTHON_MESSAGES.match(str(value)))):
        raise DataError(f"`{longest}` holds Python lists of messages, not JSON. Write them with json.dumps")
    return longest


def _mostly(values: list[Any], fits: Callable[[Any], bool]) -> bool:
    return 2 * sum(map(fits, values)) > len(values)


def _is_text(values: list[Any]) -> bool:
    return _mostly(values, lambda value: isinstance(value, str) and not JSON_MESSAGES.match(value))


def _is_number(values: list[Any]) -> bool:
    return _mostly(values, lambda value: type(value) in (int, float))


def _has_words(value: Any) -> bool:
    """Tell a text from an id, a URL or a number. Not every script has spaces."""
    return isinstance(value, str) and bool(re.search(r"\S\s+\S|[^\x00-\x7f]", value))


def _is_list_of_pairs(value: Any) -> bool:
    return isinstance(value, list) and isinstance(value[0], list) and len(value[0]) == 2


def _is_chat(values: list[Any]) -> bool:
    def is_conversation(value: Any) -> bool:
        if isinstance(value, list):
            return isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])
        return isinstance(value, str) and bool(JSON_MESSAGES.match(value))

    return _mostly(values, is_conversation)
