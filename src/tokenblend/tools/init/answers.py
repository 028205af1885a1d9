"""Finds the fields beside a response that decide what is trained on: its verdict, its reasoning and its options."""

from typing import Any

from tokenblend.documents.dialect import think_block
from tokenblend.documents.messages import REASONING_KEYS
from tokenblend.documents.prompt_parts import PROMPT_PARTS, is_left_out, part_shape, variable
from tokenblend.documents.records import leaves, pick
from tokenblend.documents.text_numbers import read_text

Record = dict[str, Any]
_GOOD = ("kto_tag", "label", "correct", "is_correct", "desirable", "accepted", "is_accepted", "chosen", "is_chosen")
_BAD = ("rejected", "is_rejected", "incorrect", "is_incorrect", "wrong", "is_wrong")
_REASONING = (*REASONING_KEYS, "thoughts", "rationale", "reasoning_trace", "cot", "complex_cot", "chain_of_thought")
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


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
        prompts = ("\n".join(leaves([pick(record, prompt)])) for record in records)
        if not values or any(is_left_out(one.get(name), text) for one, text in zip(records, prompts, strict=True)):
            found = {part_shape(name, value) for value in values if isinstance(value, str | list | dict)}
            shapes[name] = found.pop() if len(found) == 1 else "any"
    return shapes


def option_columns(records: list[Record]) -> list[str]:
    """List the options that have a field each, as A, B, C or option_a, option_b."""
    by_lower_case = {name.lower(): name for name in _names(records)}
    for start in ("", "option_", "option", "choice_", "answer_", "op"):
        columns = []
        for letter in _LETTERS.lower():
            if start + letter not in by_lower_case:
                break
            columns.append(by_lower_case[start + letter])
        if len(columns) > 1:
            return columns
    return []


def options_template(columns: list[str]) -> str:
    names = map(variable, columns)
    return "\n" + "".join(
        f"{{% if {name} or {name} == 0 %}}{{{{ '\\n' }}}}{letter}. {{{{ {name} }}}}{{% endif %}}"
        for letter, name in zip(_LETTERS, names, strict=False)
    )


def reasoning_field(records: list[Record]) -> str | None:
    """Name the field with the thoughts before the answer. Single words are a setting, such as "high"."""
    for name in _names(records):
        if name.lower() in _REASONING and any(isinstance(v, str) and " " in v for v in _filled(records, name)):
            return name
    return None


def first_option_number(records: list[Record], response: str, shapes: dict[str, str], columns: list[str]) -> int | None:
    """If the response is the number of a lettered option, tell whether they count from 0 or from 1."""
    listed = next((name for name, shape in shapes.items() if shape == "choices"), None)
    answered = [record for record in records if pick(record, response) not in (None, "")]
    numbers = [read_text(pick(record, response)) for record in answered]
    if not (listed or columns) or any(type(number) is not int for number in numbers):
        return None
    options = [(one.get(listed) or []) if listed else [one.get(name) for name in columns] for one in answered]
    pairs = list(zip(numbers, options, strict=True))
    if all(str(number) in map(str, own) for number, own in pairs):  # it is the option itself
        return None
    return next((first for first in (0, 1) if all(0 <= number - first < len(own) for number, own in pairs)), None)


def response_template(response: str, reasoning: str | None, first_number: int | None) -> str | None:
    """Write a template for a response that its field alone would not give. A run finds the usual reasoning itself."""
    if first_number is None and reasoning in (None, *REASONING_KEYS):
        return None
    answer = variable(response)
    if first_number is not None:
        answer = f"'{'?' * first_number}{_LETTERS}'[{answer} | int]"
    thoughts = ""
    if reasoning:
        thoughts = f"{{% if {variable(reasoning)} %}}{think_block(f'{{{{ {variable(reasoning)} }}}}')}{{% endif %}}"
    return f"{thoughts}{{{{ {answer} }}}}"
