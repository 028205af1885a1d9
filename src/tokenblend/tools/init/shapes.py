"""Works out what a file holds, and the keys that read it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenblend.documents.chat.conversations import KWARGS_FIELD
from tokenblend.documents.chat.messages import parsed_if_json
from tokenblend.documents.kinds.conversation import CHOSEN_FIELD
from tokenblend.documents.prompt_parts import SYSTEM_FIELDS, prompt_template
from tokenblend.documents.records import CONVERSATION_FIELDS, JSON_MESSAGES, PYTHON_MESSAGES, is_message
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.extensions import COMPRESSED_NAME, extension_of
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers import llmc_header
from tokenblend.sources.segments import EXPANSION
from tokenblend.tools.init import answers
from tokenblend.tools.init.first_records import first_lines, first_records
from tokenblend.tools.init.found import PLAIN_TEMPLATE, FoundSource, Kind
from tokenblend.wording import some_of

# Each in the order of preference.
_TEXT_NAMES = ("text", "content", "raw_content", "document", "body", "article", "code", "story")
_PROMPT_NAMES = ("instruction", "prompt", "question", "problem", "query", "input", "inputs")
_RESPONSE_NAMES = ("output", "response", "completion", "chosen", "solution", "answer", "answerkey", "target", "targets")
_REJECTED = re.compile(r"rejected|dispreferred", re.IGNORECASE)
_LEAST_PASSAGE_WORDS = 3
_MOST_NAME_WORDS = 5
_LONGEST_BOOK_BYTES = 8 << 20
_SHORT_TEXT_BYTES = 64 << 10
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")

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
    prompt_parts: dict[str, str] = field(default_factory=dict, compare=False)
    """The fields that belong to the prompt too, with their shapes. One file may use them and the next not."""
    option_columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = field(default=(), compare=False)


def shape_of(file: InputFile) -> Shape:
    """Raises a DataError that says why the file cannot be a source."""
    if extension_of(file.name) == "bin":
        with open_input(file) as stream:
            head = read_bytes_between(stream, 0, llmc_header.HEADER_BYTES)
        if not llmc_header.is_shard(head):
            raise DataError("a .bin needs an llm.c header, or Megatron's .idx beside it")
        is_gpt2 = llmc_header.parse_header(file.shown, head, file.size_bytes)[0] == llmc_header.VARIANTS["gpt2"]
        return Shape("tokens", (("format", "llmc"), *(() if is_gpt2 else (("tokenized_with", ""),))))
    records = first_records(file)
    if records is None:
        return Shape("text", is_plain_text=True)
    if len(records) == 1 and (key := _list_of_records(records[0])):
        return _shape_of_records(first_records(file, key) or [], {"records_field": key})
    return _shape_of_records(records, {})


def source_of(name: str, where: dict[str, Any], shapes: list[Shape], files: list[InputFile]) -> FoundSource:
    """Describe the source that reads files of equal shape. `where` has the keys that name them."""
    shape, keys, notes = shapes[0], dict(shapes[0].keys), list(shapes[0].notes)
    if shape.is_plain_text:
        keys["text_unit"] = unit = _text_unit(files)
        if unit != "file":
            notes.append(f"Each {unit} was taken for a document. If that cuts its texts apart, change `text_unit`.")
    parts: dict[str, str] = {}
    for part, form in (item for alike in shapes for item in alike.prompt_parts.items() if item[1] != "any"):
        parts[part] = form if parts.get(part, form) == form else "any"
    parts = {part: "any" for alike in shapes for part in alike.prompt_parts} | parts
    unread = dict.fromkeys(other for alike in shapes for other in alike.fields if other not in parts)
    source = FoundSource(name, shape.kind, where | keys, list(unread), notes)
    if prompt := keys.get("prompt_field"):
        options = dict.fromkeys(shape.option_columns, "lettered")
        # A chat template has its own place for a system prompt.
        in_chat = {part: form for part, form in parts.items() if part not in SYSTEM_FIELDS}
        if in_chat or options:
            source.set_prompt_template(prompt_template(prompt, in_chat | options))
        if in_chat != parts:
            source.keys[PLAIN_TEMPLATE] = prompt_template(prompt, parts | options)
    return source


def _text_unit(files: list[InputFile]) -> str:
    """Take a file for one document unless it is longer than any book, or a lone list of whole sentences."""
    sizes = sorted(file.size_bytes * (EXPANSION if COMPRESSED_NAME.search(file.name) else 1) for file in files)
    could_be_books = sizes[len(sizes) // 2] <= _LONGEST_BOOK_BYTES and sizes[-1] <= LIMITS.record_bytes // 2
    if could_be_books and (len(files) > 1 or sizes[-1] <= _SHORT_TEXT_BYTES):
        return "file"
    lines = first_lines(max(files, key=lambda file: file.size_bytes))
    if could_be_books:
        return "line" if len(lines) > 1 and all(map(_SENTENCE_END.search, lines)) else "file"
    return "line" if all(map(str.strip, lines)) else "paragraph"


def _list_of_records(record: dict[str, Any]) -> str | None:
    """Name the list of a file like {"data": [...]}."""
    columns = _columns([record])
    if _named(columns, (*_TEXT_NAMES, *_PROMPT_NAMES), _is_text) or any(map(_is_chat, columns.values())):
        return None
    lists = {
        name: len(value) for name, [value] in columns.items() if isinstance(value, list) and isinstance(value[0], dict)
    }
    return max(lists, key=lists.__getitem__, default=None)


def _shape_of_records(records: list[dict[str, Any]], keys: dict[str, str]) -> Shape:
    present = _columns(records)
    columns = {name: values for name, values in present.items() if 2 * len(values) >= len(records)} or present
    columns = {name: values for name, values in columns.items() if not _REJECTED.search(name)}
    prompt = _named(columns, _PROMPT_NAMES, lambda values: _is_text(values) or _is_chat(values))
    response = _named(columns, _RESPONSE_NAMES, _is_answer)
    content = _named(columns, CONVERSATION_FIELDS, _is_chat)
    if content and response and _mostly(columns[content], _awaits_answer):
        content, prompt = None, content
    if not content and response and _mostly(columns[response], _starts_with_question):
        content = response  # it holds the prompt too
    kind: Kind = "chat"
    notes = []
    if not content and prompt and response:
        if not (_is_chat(columns[prompt]) or _is_chat(columns[response])):
            kind = "alpaca" if prompt.lower() == "instruction" else "pairs"
    elif not content and (content := _named(columns, _TEXT_NAMES, _is_text)):
        kind = "text"
    elif not content and response and response.lower() == CHOSEN_FIELD and _is_prose(columns[response]):
        kind, content = "text", response
        notes.append(f"No field has a prompt's usual name, so `{content}` was taken for the whole text.")
    elif not (content := content or next((name for name, values in columns.items() if _is_chat(values)), None)):
        kind, content = "text", _longest_text(columns)
        notes.append(f"No field has a usual name, so `{content}` was taken: it holds the longest texts.")
    read = [content] if content else [prompt or "", response or ""]
    keys = keys | dict(zip(("content_field",) if content else ("prompt_field", "response_field"), read, strict=True))
    parts, options = {}, []
    if not content and _is_text(columns[read[0]]):
        parts, options = answers.prompt_parts(records, *read), answers.unread_options(records, *read)
    if kind in ("alpaca", "pairs"):
        response = read[1]
        reasoning = answers.reasoning_field(records)
        first_number = answers.first_option_number(records, response, parts, options)
        if template := answers.response_template(response, reasoning, first_number):
            del keys["response_field"]
            keys["response_template"] = template
        if first_number is not None:
            notes.append(f"`{response}` was taken for the number of an option, counted from {first_number}.")
        read += filter(None, [reasoning])
    if kind != "text":
        if verdict := answers.verdict_filter(records, read):
            flag, keys["where"] = verdict
            read.append(flag)
            notes.append(f"`{flag}` marks answers as good or bad, so `where` keeps the good ones.")
        read += [*options, *SYSTEM_FIELDS, "tools", KWARGS_FIELD]
    unread = tuple(name for name in present if name not in read and name.partition(".")[0] not in parts)
    # `text` usually is the pair once more, in some template.
    texts = [name for name in unread if name != "text" and name in columns and _is_prose(columns[name])]
    if kind in ("alpaca", "pairs") and texts:
        names = some_of([f"`{name}`" for name in texts], 6)
        notes.append(f"The text in {names} is left out. If the prompt needs it, put it in a `prompt_template`.")
    return Shape(kind, tuple(keys.items()), False, unread, parts, tuple(options), tuple(notes))


def _columns(records: list[dict[str, Any]]) -> Columns:
    """Collect the fields, and those of objects one level down."""
    columns: Columns = {}
    for record in records:
        for outer, value in record.items():
            is_nested = isinstance(value, dict) and not is_message(value)
            inner = {f"{outer}.{key}": member for key, member in value.items()} if is_nested else {outer: value}
            for name, member in inner.items():
                if member not in (None, "", []):
                    columns.setdefault(name, []).append(member)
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


def _is_prose(values: list[Any]) -> bool:
    return _is_text(values) and _mostly(values, lambda value: len(str(value).split()) >= _LEAST_PASSAGE_WORDS)


def _is_answer(values: list[Any]) -> bool:
    is_other = _mostly(values, lambda value: type(value) in (int, float) or is_message(value))
    return is_other or _is_text(values) or _is_chat(values)


def _speakers(value: Any) -> list[str]:
    turns = parsed_if_json(value)
    turns = turns if isinstance(turns, list) else []
    return [str(turn.get("role") or turn.get("from")).lower() for turn in turns if isinstance(turn, dict)]


def _awaits_answer(value: Any) -> bool:
    return _speakers(value)[-1:] in (["user"], ["human"], ["tool"], ["observation"])


def _starts_with_question(value: Any) -> bool:
    return _speakers(value)[:1] in (["system"], ["user"], ["human"])


def _has_words(value: Any) -> bool:
    """Tell a text from an id, a URL or a number. Not every script has spaces."""
    return isinstance(value, str) and bool(re.search(r"\S\s+\S|[^\x00-\x7f]", value))


def _is_chat(values: list[Any]) -> bool:
    def is_conversation(value: Any) -> bool:
        if isinstance(value, list):
            return isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])
        return isinstance(value, str) and bool(JSON_MESSAGES.match(value))

    return _mostly(values, is_conversation)
