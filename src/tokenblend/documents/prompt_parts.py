"""The fields that belong to a prompt though they lie beside it, and the `prompt_template` that puts them in."""

import itertools
import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenblend.documents.records import is_message, leaves

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_PASSAGES = ("passage", "passages", "paragraph", "article", "story", "document", "documents", "background")
_SCHEMAS = ("schema", "db_schema", "sql_schema", "table_schema", "sql_context")
_BEFORE = (*SYSTEM_FIELDS, "history", "instruction", *_PASSAGES, *_SCHEMAS)
_CHOICES = ("choices", "options", "endings", "answer_choices")
_INPUTS = ("input", "inputs")
"""A number in one of these is content. In `document` or `question` it is an id."""
_AFTER = ("context", "contexts", *_INPUTS, "question", *_CHOICES)
PROMPT_PARTS = tuple(spelled for name in (*_BEFORE, *_AFTER) for spelled in (name, name.capitalize()))
"""In the order in which a prompt shows them."""

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_STARTS = ("option", "option_", "option ", "choice", "choice_")
_SERIES = [
    *((start, LETTERS) for start in ("", *_STARTS, "answer", "answer_", "op")),
    *((start, labels) for start in (*_STARTS, "ending", "sol") for labels in ("0123456789", "123456789")),
]
OPTION_FIELDS = tuple(
    dict.fromkeys(
        spelled
        for start, labels in _SERIES
        for label in (labels[:10] if start else labels)
        for spelled in (start + label, start + label.lower(), start.capitalize() + label)
    )
)
"""The options of a question that have a field each, as A, B, C or option1, option2."""

_LABEL = re.compile(r"\b\w\w? ?[.):\]-]\s*|\n[-*\s]*")
_NAMES_A_LETTER = re.compile(r"\b[A-J]\b|^\W*[a-j]\W*$")
_LETTER = "{{ 'ABCDEFGHIJKLMNOPQRSTUVWXYZ'[loop.index0] }}"
_LINES = {
    "texts": ("item in @", "{{ item }}"),
    "choices": ("item in @", _LETTER + ". {{ item }}"),
    "labelled": ("item in @.text", "{{ @.label[loop.index0] }}. {{ item }}"),
    "by_label": ("label, item in @.items() if item is not none", "{{ label }}. {{ item }}"),
    "exchanges": ("turn in @", "{{ turn[0] }}\n{{ turn[1] }}"),
    "messages": ("turn in @", "{{ turn.content }}"),
}
"""By shape: the loop over a field, for which @ stands, and the line that each item gives."""


def option_columns(names: Iterable[str], read: Iterable[str]) -> list[str]:
    """List the options among a record's fields, in their order. The prompt and the response, in `read`, are none."""
    by_lower_case: dict[str, str] = {}
    for name in names:
        by_lower_case.setdefault(name.lower(), name)
    for name in read:
        by_lower_case.pop(name.lower(), None)
    for start, labels in _SERIES:
        columns = list(itertools.takewhile(by_lower_case.__contains__, (start + label.lower() for label in labels)))
        if len(columns) > 1:
            return [by_lower_case[column] for column in columns]
    return []


def is_left_out(name: str, value: Any, prompt: str, response: Any) -> bool:
    """Tell whether a field beside the prompt is filled, with something that the prompt does not hold already."""
    if not isinstance(value, str | list | dict) and not (type(value) in (int, float) and name.lower() in _INPUTS):
        return False
    if name.lower() in _CHOICES and not isinstance(value, str):
        is_labelled = part_shape(name, value) == "labelled"
        return are_options_left_out(value["text"] if is_labelled else value, prompt, response)
    return any(text.strip() not in prompt for text in leaves([value]))


def are_options_left_out(value: Any, prompt: str, response: Any) -> bool:
    """An answer such as B needs the options as a list, in their order. For any other, their words are enough."""
    options = [text.strip() for text in leaves([value])]
    if any(option not in prompt for option in options):
        return True
    answer = "\n".join(leaves([response])).strip()
    if answer in options or any(len(option) > 1 and option in answer for option in options):
        return False
    is_position = len(answer) == 1 and answer.isdigit() and not all(map(str.isdigit, options))
    if not (is_position or _NAMES_A_LETTER.search(answer)):
        return False
    starts = (label.end() for label in _LABEL.finditer(prompt))
    return not all(any(prompt.startswith(option, start) for start in starts) for option in options)


def part_shape(name: str, value: Any) -> str:
    """Name the form of a field's value, which decides how a template prints it."""
    if isinstance(value, str):
        return "text"
    if not isinstance(value, list | dict):
        return "any"
    if isinstance(value, dict):
        if isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
            return "labelled"
        return "by_label" if _are_plain(value.values()) else "any"
    if _are_plain(value):
        return "choices" if name.lower() in _CHOICES else "texts"
    if all(isinstance(item, list) and len(item) == 2 and _are_plain(item) for item in value):
        return "exchanges"
    return "messages" if all(is_message(item) and isinstance(item.get("content"), str) for item in value) else "any"


def _are_plain(values: Any) -> bool:
    return not any(isinstance(value, list | dict) for value in values)


def variable(field: str) -> str:
    """Spell a field as a template reaches it."""
    names = field.split(".")
    if all(name.isidentifier() and not keyword.iskeyword(name) and not hasattr(dict, name) for name in names):
        return field
    return "record" + "".join(f"[{name!r}]" for name in names)


def prompt_template(prompt_field: str, shapes: Mapping[str, str]) -> str:
    """Write a template that puts fields of `PROMPT_PARTS`, each with its `part_shape`, around the prompt's own.

    Any other field is one of the `option_columns`. It gets a letter, or its own number if its shape is "numbered".
    """
    before = after = ""
    for name in filter(shapes.__contains__, PROMPT_PARTS):
        if shapes[name] in _LINES:
            loop, line = _LINES[shapes[name]]
            printed = f"{{% for {loop} %}}{line}{{% if not loop.last %}}\n{{% endif %}}{{% endfor %}}"
        else:
            printed = "{{ @ }}" if shapes[name] == "text" else "{{ @ if @ is string else @ | tojson }}"
        is_filled = "@ or @ == 0" if shapes[name] == "any" else "@"
        if name.lower() in _BEFORE:
            before += f"{{% if {is_filled} %}}{printed}\n\n{{% endif %}}".replace("@", name)
        else:
            after += f"{{% if {is_filled} %}}\n\n{printed}{{% endif %}}".replace("@", name)
    options = sorted((name for name in shapes if name not in PROMPT_PARTS), key=lambda name: name[-1].upper())
    filled = {name: f"{variable(name)} or {variable(name)} == 0" for name in options}
    after += f"{{% if {filled[options[0]]} %}}{{{{ '\\n' }}}}{{% endif %}}" if options else ""
    for name in options:
        label = name[-1].upper()
        if label.isdigit() and shapes[name] != "numbered":
            label = LETTERS[int(label) - int(options[0][-1])]
        after += f"{{% if {filled[name]} %}}{{{{ '\\n' }}}}{label}. {{{{ {variable(name)} }}}}{{% endif %}}"
    return f"{before}{{{{ {variable(prompt_field)} }}}}{after}"
