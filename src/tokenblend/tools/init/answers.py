"""Finds the fields beside a response that decide what is trained on: its verdict, its reasoning and its options."""

from typing import Any

from tokenblend.documents.chat.dialect import think_block
from tokenblend.documents.chat.messages import REASONING_KEYS
from tokenblend.documents.prompt_parts import (
    LETTERS,
    PROMPT_PARTS,
    are_options_left_out,
    is_left_out,
    option_columns,
    part_shape,
    variable,
)
from tokenblend.documents.records import leaves, value_at
from tokenblend.selection.filters.text_values import read_text

Record = dict[str, Any]
_GOOD = ("kto_tag", "label", "correct", "is_correct", "desirable", "accepted", "is_accepted", "chosen", "is_chosen")
_BAD = ("rejected", "is_rejected", "incorrect", "is_incorrect", "wrong", "is_wrong")
_REASONING = (*REASONING_KEYS, "thoughts", "rationale", "reasoning_trace", "cot", "complex_cot", "chain_of_thought")


def _filled(records: list[Record], name: str) -> list[Any]:
    return [record[name] for record in records if record.get(name) not in (None, "", [], {})]


def _names(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def verdict_filter(records: list[Record], read: list[str]) -> tuple[str, str] | None:
    """Give the field that marks answers as good or bad, and a `where` that keeps the good ones."""
    for name in _names(records):
        values = [read_text(value) for value in _filled(records, name)]
        if name in read or name.lower() not in _GOOD + _BAD or not values or any(v not in (0, 1) for v in values):
            continue
        is_good = name.lower() in _GOOD
        wanted = str(is_good).lower() if isinstance(values[0], bool) else str(int(is_good))
        unmarked = f"{variable(name)} is none or " if len(values) < len(records) else ""
        return name, f"{unmarked}{variable(name)} == {wanted}"
    return None


def prompt_parts(records: list[Record], prompt: str, response: str) -> dict[str, str]:
    """Give the shape of each field that belongs to the prompt. One that is empty so far may be filled further on."""
    shapes = {}
    for name in _names(records):
        if name not in PROMPT_PARTS or name in (prompt, response):
            continue
        values = _filled(records, name)
        if not values or any(
            is_left_out(name, record.get(name), *_pair(record, prompt, response)) for record in records
        ):
            found = {part_shape(name, value) for value in values}
            shapes[name] = found.pop() if len(found) == 1 else "any"
    return shapes


def _pair(record: Record, prompt: str, response: str) -> tuple[str, Any]:
    return "\n".join(leaves([value_at(record, prompt)])), value_at(record, response)


def unread_options(records: list[Record], prompt: str, response: str) -> list[str]:
    """List the options that have a field each, unless the prompts show them already."""
    columns = option_columns(_names(records), (prompt, response))
    lacking = (
        are_options_left_out(list(map(record.get, columns)), *_pair(record, prompt, response)) for record in records
    )
    return columns if any(lacking) else []


def has_options(records: list[Record], prompt: str, response: str) -> bool:
    shapes = prompt_parts(records, prompt, response).values()
    return bool(option_columns(_names(records), (prompt, response))) or not {
        "choices",
        "labelled",
        "by_label",
    }.isdisjoint(shapes)


def reasoning_field(records: list[Record]) -> str | None:
    """Name the field with the thoughts before the answer. Single words are a setting, such as "high"."""
    for name in _names(records):
        if name.lower() in _REASONING and any(isinstance(v, str) and " " in v for v in _filled(records, name)):
            return name
    return None


def first_option_number(records: list[Record], response: str, shapes: dict[str, str], columns: list[str]) -> int | None:
    """If the response is the number of a lettered option, tell whether they count from 0 or from 1."""
    listed = next((name for name, shape in shapes.items() if shape == "choices"), None)
    answered = [record for record in records if value_at(record, response) not in (None, "")]
    written = [str(value_at(record, response)).strip() for record in answered]
    if not (listed or columns) or not all(text.isdecimal() and len(text) < 3 for text in written):
        return None
    numbers = list(map(int, written))
    options = [(record.get(listed) or []) if listed else [record.get(name) for name in columns] for record in answered]
    pairs = list(zip(numbers, options, strict=True))
    if all(str(number) in map(str, own) for number, own in pairs):  # it is the option itself
        return None
    firsts = (1, 0) if columns and columns[0].endswith("1") else (0, 1)
    return next((first for first in firsts if all(0 <= number - first < len(own) for number, own in pairs)), None)


def response_template(response: str, reasoning: str | None, first_number: int | None) -> str | None:
    """Write a template for a response that its field alone would not give. A run finds the usual reasoning itself."""
    if first_number is None and reasoning in (None, *REASONING_KEYS):
        return None
    answer = variable(response)
    if first_number is not None:
        answer = f"'{'?' * first_number}{LETTERS}'[{answer} | int]"
    thoughts = ""
    if reasoning:
        thoughts = f"{{% if {variable(reasoning)} %}}{think_block(f'{{{{ {variable(reasoning)} }}}}')}{{% endif %}}"
    return f"{thoughts}{{{{ {answer} }}}}"
