"""The fields that belong to a prompt though they lie beside it, and the `prompt_template` that puts them in."""

import keyword
from collections.abc import Mapping
from typing import Any

from tokenblend.documents.records import is_message, leaves

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_PASSAGES = ("passage", "passages", "paragraph", "article", "story", "document", "documents", "background", "schema")
_BEFORE = (*SYSTEM_FIELDS, "history", "instruction", *_PASSAGES)
_CHOICES = ("choices", "options", "endings", "answer_choices")
_AFTER = ("context", "contexts", "input", "inputs", "question", *_CHOICES)
PROMPT_PARTS = tuple(spelled for name in (*_BEFORE, *_AFTER) for spelled in (name, name.capitalize()))
"""In the order in which a prompt shows them."""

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


def is_left_out(value: Any, prompt: str) -> bool:
    """Tell whether a field beside the prompt is filled, with something that the prompt does not hold already."""
    return isinstance(value, str | list | dict) and any(text.strip() not in prompt for text in leaves([value]))


def part_shape(name: str, value: Any) -> str:
    """Name the form of a field's value, which decides how a template prints it."""
    if isinstance(value, str):
        return "text"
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
    """Write a template that puts fields of `PROMPT_PARTS`, each with its `part_shape`, around the prompt's own."""
    before = after = ""
    for name in sorted(shapes, key=PROMPT_PARTS.index):
        if shapes[name] in _LINES:
            loop, line = _LINES[shapes[name]]
            printed = f"{{% for {loop} %}}{line}{{% if not loop.last %}}\n{{% endif %}}{{% endfor %}}"
        else:
            printed = "{{ @ }}" if shapes[name] == "text" else "{{ @ if @ is string else @ | tojson }}"
        if name.lower() in _BEFORE:
            before += f"{{% if @ %}}{printed}\n\n{{% endif %}}".replace("@", name)
        else:
            after += f"{{% if @ %}}\n\n{printed}{{% endif %}}".replace("@", name)
    return f"{before}{{{{ {variable(prompt_field)} }}}}{after}"
