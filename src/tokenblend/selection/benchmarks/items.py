"""A benchmark's items, and the texts that stand for each: the whole item, and each of its fields alone.

A field is judged among the same field of its benchmark's other items, as if nothing else had been named. So naming a
further field only adds to what is looked for.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenblend.documents.chat.messages import parsed_if_json
from tokenblend.documents.record_templates import RecordTemplate, compile_record_template
from tokenblend.documents.records import is_message, value_at
from tokenblend.selection.benchmarks.evidence import LONGEST_SPAN, MOST_SHARING, Text
from tokenblend.selection.benchmarks.letters import unescaped
from tokenblend.store.options import Recipe

_ANSWER_NAME = re.compile(
    "answer|choice|option|label|target|solution|response|output|completion|ending|distractor|^[a-e]$", re.IGNORECASE
)

_PROMPT_FIELDS = ("instruction", "input")
"""Either is half of a prompt, so naming one as the prompt brings in the other."""

_ASKING_ROLES, _SYSTEM_ROLES = ("user", "human"), ("system", "developer")

_MOST_QUESTIONS_PER_PASSAGE = 32


class Part(NamedTuple):
    field: str
    text: str
    is_answer: bool


class BenchmarkItem(NamedTuple):
    text: str
    ngram: int
    parts: tuple[Part, ...] = ()
    benchmark: str = ""

    @property
    def question(self) -> tuple[str, ...]:
        """Rows that differ only in their answers have the same."""
        return tuple(part.text for part in self.parts if not part.is_answer)


def read_item(record: dict[str, Any], recipe: Recipe) -> tuple[str, tuple[Part, ...]]:
    """Give a record's whole text and its parts. No chat template is needed, and an answer may be empty."""
    fields, texts, parts = recipe.fields, list[str](), list[Part]()
    has_prompt, answer_fields = not recipe.has_plain_texts, fields[1:]
    if has_prompt and fields[0] in _PROMPT_FIELDS:
        fields = (*(name for name in _PROMPT_FIELDS if record.get(name) and name not in answer_fields), *answer_fields)
    for field in fields:
        is_answer = field in answer_fields
        if field in recipe.record_templates:
            template = compile_record_template(recipe.record_templates[field], field)
            value = template.render(record)
            parts += _template_parts(template, record, value, is_answer)
        else:
            value = value_at(record, field)
        is_json = field in recipe.json_fields or recipe.content_type == "messages"
        parsed = parsed_if_json(value) if is_json else value
        texts += _strings(parsed)
        if has_prompt or not isinstance(parsed, str):
            parts += _parts(field, parsed, is_answer)
    return "\n".join(texts), tuple(parts)


def _template_parts(template: RecordTemplate, record: dict[str, Any], text: str, is_answer: bool) -> list[Part]:
    """List the fields that a template has printed, and its text up to the answers, as a shorter template would be."""
    parts, printed = list[Part](), text.casefold()
    for name in template.fields:
        parts += _parts(name, record.get(name), is_answer or bool(_ANSWER_NAME.search(name)), printed)
    ends = [text.find(part.text) + len(part.text) for part in parts if not part.is_answer and part.text in text]
    if ends and any(map(_ANSWER_NAME.search, template.fields)):
        parts.append(Part(f"{template.key} before its answers", text[: max(ends)], False))
    return parts


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        skipped = ("role", "from", "type") if is_message(value) or "text" in value else ()
        value = [value[key] for key in sorted(value) if key not in skipped]  # tables reorder keys
    if isinstance(value, list):
        for inner in value:
            yield from _strings(inner)
    elif isinstance(value, str | int | float) and value != "":
        yield str(value)


def _parts(field: str, value: Any, is_answer: bool, printed: str | None = None) -> Iterator[Part]:
    """Split a field into its turns or inner fields. Of a template's field, only what it has `printed` counts."""
    if isinstance(value, list) and value and is_message(value[0]):
        for message in value:
            yield from _parts(field, message, is_answer, printed)
        return
    if is_message(value):
        role = value.get("role") or value.get("from")
        if role in _SYSTEM_ROLES:
            return
        field, is_answer = f"{field}.{role}", role not in _ASKING_ROLES
    elif isinstance(value, dict):
        for key in sorted(value):
            yield from _parts(f"{field}.{key}", value[key], is_answer or bool(_ANSWER_NAME.search(key)), printed)
        return
    strings = [text for text in _strings(value) if printed is None or text.strip().casefold() in printed]
    if strings:
        yield Part(field, "\n".join(strings), is_answer)


def _instructions(items: Sequence[BenchmarkItem]) -> set[tuple[str, Part]]:
    """Find the parts that stand beside many different questions of their benchmark. A passage has only a few."""
    beside = defaultdict(set)
    for item in items:
        for part in item.parts:
            beside[item.benchmark, part].add(item.question)
    totals = Counter(benchmark for benchmark, _ in {(item.benchmark, item.question) for item in items})
    return {
        (benchmark, part)
        for (benchmark, part), questions in beside.items()
        if len(questions) > max(MOST_SHARING, min(_MOST_QUESTIONS_PER_PASSAGE, totals[benchmark] // 4))
    }


def texts_of(items: Sequence[BenchmarkItem]) -> list[Text]:
    instructions, texts = _instructions(items), []
    groups: dict[tuple[str, str], int] = {}
    for number, item in enumerate(items):
        for part in (Part("", item.text, False), *item.parts):
            if (item.benchmark, part) in instructions:
                continue
            group = groups.setdefault((item.benchmark, part.field), len(groups))
            text = unescaped(part.text)
            texts.append(Text(text, number, group, min(item.ngram, LONGEST_SPAN), part.is_answer))
            if text != part.text and not part.is_answer:
                # LaTeX's \times reads as an escape. This finds the whole of it where the backslashes are gone.
                texts.append(Text(part.text, number, -1, LONGEST_SPAN, False))
    return texts
