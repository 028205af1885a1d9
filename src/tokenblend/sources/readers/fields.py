"""Which fields the readers of tables deliver. A plain text gets none beside it: its line is part of a chunk's key."""

import re
from collections.abc import Callable, Collection
from typing import Any

from tokenblend.store.options import Reading

_MAY_BE_MESSAGES = re.compile(r'\s*\[\s*\{\s*"|\s*\{.{0,20000}?"(?:messages|conversations?)"\s*:\s*\[', re.DOTALL)


def missing_field(reading: Reading, has: Callable[[str], bool]) -> str | None:
    """Name a field that the file must have and lacks. A template's fields may be absent, but not all of them."""
    if reading.template_fields and not any(map(has, reading.template_fields)):
        return reading.template_fields[0]
    return next((field for field in reading.fields if not has(field)), None)


def without_idle_fields(record: dict[str, Any], reading: Reading, beside: Collection[str]) -> dict[str, Any]:
    """Leave out the fields in `beside` that are empty, and all of them if the record is a plain text."""
    is_idle = False
    if reading.content_field is not None and reading.content_field in record:
        content = record[reading.content_field]
        is_idle = content is None or (isinstance(content, str) and not _MAY_BE_MESSAGES.match(content))
    return {name: value for name, value in record.items() if name not in beside or (_is_filled(value) and not is_idle)}


def _is_filled(value: Any) -> bool:
    return bool(value) or type(value) in (int, float)
