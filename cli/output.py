"""Prints text, tables and JSON."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNLIMITED_WIDTH = 1 << 20


def printable(text: str) -> str:
    """Escape control characters, so that documents and file names cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(kind: str, messages: Iterable[str]) -> None:
    for message in messages:
        print(f"{kind}: {printable(message)}", file=sys.stderr)


def print_json(result: Any) -> None:
    print(
        json.dumps(
            result,
            default=lambda value: {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        )
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    """Print aligned columns. Cells are never read as markup, wrapped or cut, so that paths can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="left" if number in left else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for line in Console(width=_UNLIMITED_WIDTH, height=1).render_lines(table, pad=False):
        say("".join(segment.text for segment in line).rstrip())


def optional(value: float | None, format: str) -> str:
    return "-" if value is None else f"{value:{format}}"


def say_arguments(trainer: str, text: str) -> None:
    # Lines of code are not indented, so that they can be pasted.
    say(f"\nArguments for {trainer}:\n" + (text if "\n" in text else f"  {text}"))
