"""The fields of a file's first records, and what their values look like."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tokenblend.documents.chat.messages import parsed_if_json
from tokenblend.documents.records import JSON_MESSAGES, PYTHON_MESSAGES, is_message
from tokenblend.errors import DataError
from tokenblend.wording import some_of

_LEAST_PASSAGE_WORDS = 3
_MOST_NAME_WORDS = 5

Columns = dict[str, list[Any]]
"""Each field's values that are not empty."""


def columns_of(records: list[dict[str, Any]]) -> Columns:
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


def named_like(columns: Columns, names: Iterable[str], fits: Callable[[list[Any]], bool]) -> str | None:
    matches = (
        column for name in names for column, values in columns.items() if column.lower() == name and fits(values)
    )
    return next(matches, None)


def longest_text(columns: Columns) -> str:
    texts = {name: values for name, values in columns.items() if is_text(values)}
    if not (prose := [name for name, values in texts.items() if mostly(values, _has_words)]):
        raise DataError(f"no field holds texts or messages. Its fields are: {some_of(columns, 12) or 'none'}")
    longest = max(prose, key=lambda name: sum(len(str(value)) for value in texts[name]))
    if len(longest.split()) > _MOST_NAME_WORDS:
        raise DataError("its first row looks like data. Add a header row that names the columns")
    if mostly(texts[longest], lambda value: bool(PYTHON_MESSAGES.match(str(value)))):
        raise DataError(f"`{longest}` holds Python lists of messages, not JSON. Write them with json.dumps")
    return longest


def mostly(values: list[Any], fits: Callable[[Any], bool]) -> bool:
    return 2 * sum(map(fits, values)) > len(values)


def is_text(values: list[Any]) -> bool:
    return mostly(values, lambda value: isinstance(value, str) and not JSON_MESSAGES.match(value))


def is_prose(values: list[Any]) -> bool:
    return is_text(values) and mostly(values, lambda value: len(str(value).split()) >= _LEAST_PASSAGE_WORDS)


def is_answer(values: list[Any]) -> bool:
    is_other = mostly(values, lambda value: type(value) in (int, float) or is_message(value))
    return is_other or is_text(values) or is_chat(values)


def _speakers(value: Any) -> list[str]:
    turns = parsed_if_json(value)
    turns = turns if isinstance(turns, list) else []
    return [str(turn.get("role") or turn.get("from")).lower() for turn in turns if isinstance(turn, dict)]


def awaits_answer(value: Any) -> bool:
    return _speakers(value)[-1:] in (["user"], ["human"], ["tool"], ["observation"])


def is_unanswered(value: Any) -> bool:
    return awaits_answer(value) and {"system", "user", "human"}.issuperset(_speakers(value))


def starts_with_question(value: Any) -> bool:
    return _speakers(value)[:1] in (["system"], ["user"], ["human"])


def _has_words(value: Any) -> bool:
    """Tell a text from an id, a URL or a number. Not every script has spaces."""
    return isinstance(value, str) and bool(re.search(r"\S\s+\S|[^\x00-\x7f]", value))


def is_chat(values: list[Any]) -> bool:
    def is_conversation(value: Any) -> bool:
        if isinstance(value, list):
            return isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])
        return isinstance(value, str) and bool(JSON_MESSAGES.match(value))

    return mostly(values, is_conversation)
