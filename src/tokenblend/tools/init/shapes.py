"""Works out what a file holds, and the keys that read it."""

import re
from dataclasses import dataclass, field
from typing import Any

from tokenblend.documents.chat.conversations import KWARGS_FIELD
from tokenblend.documents.prompt_parts import SYSTEM_FIELDS, prompt_template
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.extensions import COMPRESSED_NAME, extension_of
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers import llmc_header
from tokenblend.sources.segments import EXPANSION
from tokenblend.tools.init import answers
from tokenblend.tools.init.columns import columns_of, is_chat, is_prose, is_text, named_like
from tokenblend.tools.init.first_records import first_lines, first_records
from tokenblend.tools.init.found import PLAIN_TEMPLATE, FoundSource, Kind, Layout
from tokenblend.tools.init.parts import PROMPT_NAMES, TEXT_NAMES, find_parts, layout_of
from tokenblend.wording import some_of

_LONGEST_BOOK_BYTES = 8 << 20
_SHORT_TEXT_BYTES = 64 << 10
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")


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
    reference_fields: tuple[str, ...] = ()
    layout: Layout = field(default="messages", compare=False)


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
    source.input_bytes = sum(file.size_bytes for file in files)
    source.reference_fields, source.layout = list(shape.reference_fields), shape.layout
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
    columns = columns_of([record])
    if named_like(columns, (*TEXT_NAMES, *PROMPT_NAMES), is_text) or any(map(is_chat, columns.values())):
        return None
    lists = {
        name: len(value) for name, [value] in columns.items() if isinstance(value, list) and isinstance(value[0], dict)
    }
    return max(lists, key=lists.__getitem__, default=None)


def _shape_of_records(records: list[dict[str, Any]], keys: dict[str, str]) -> Shape:
    present = columns_of(records)
    columns = {name: values for name, values in present.items() if 2 * len(values) >= len(records)} or present
    kind, named, notes, references = find_parts(records, columns)
    keys = keys | {f"{part}_field": name for part, name in named.items()}
    read, prompt = [*named.values(), *references], named.get("prompt")
    response = named.get("response") or named.get("chosen") or ""
    parts, options = {}, []
    if prompt and is_text(columns[prompt]):
        parts, options = (
            answers.prompt_parts(records, prompt, response),
            answers.unread_options(records, prompt, response),
        )
    if kind in ("alpaca", "pairs"):
        reasoning = answers.reasoning_field(records)
        first_number = answers.first_option_number(records, response, parts, options)
        if template := answers.response_template(response, reasoning, first_number):
            del keys["response_field"]
            keys["response_template"] = template
        if first_number is not None:
            notes.append(f"`{response}` was taken for the number of an option, counted from {first_number}.")
        read += filter(None, [reasoning])
    if kind in ("chat", "alpaca", "pairs") and (verdict := answers.verdict_filter(records, read)):
        flag, keys["where"] = verdict
        read.append(flag)
        notes.append(f"`{flag}` marks answers as good or bad, so `where` keeps the good ones.")
    if kind != "text":
        read += [*options, *SYSTEM_FIELDS, "tools", KWARGS_FIELD]
    unread = tuple(name for name in present if name not in read and name.partition(".")[0] not in parts)
    layout = layout_of(named, columns)
    # `text` usually is the pair once more, in some template.
    texts = [name for name in unread if name != "text" and name in columns and is_prose(columns[name])]
    if prompt and layout != "messages" and texts:
        names = some_of([f"`{name}`" for name in texts], 6)
        notes.append(f"The text in {names} is left out. If the prompt needs it, put it in a `prompt_template`.")
    return Shape(
        kind, tuple(keys.items()), False, unread, parts, tuple(options), tuple(notes), tuple(references), layout
    )
