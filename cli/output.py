"""Prints text, tables and JSON."""

import dataclasses
import json
import os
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


def tell_some(kind: str, messages: Sequence[str], verbose: bool, most: int = 5) -> None:
    """Tell the first few, and how to see the rest."""
    shown = messages if verbose or len(messages) <= most + 1 else messages[:most]
    tell(kind, shown)
    if len(shown) < len(messages):
        tell(kind, [f"and {len(messages) - len(shown):,} more, which --verbose shows."])


def short_path(path: str) -> str:
    """Give a path from the working folder on, if it lies there and cannot then be taken for a flag, a home or a URL."""
    relative = path.removeprefix(f"{os.getcwd()}/") or "."
    return f"./{relative}" if relative != path and re.match(r"[-~]|[^/]*:", relative) else relative


def print_json(result: Any) -> None:
    print(
        json.dumps(
            result,
            default=lambda value: {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        )
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    """Print the columns that have anything. No cell is read as markup, wrapped or cut, so paths can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    columns = [number for number in range(len(header)) if not rows or any(row[number] for row in rows)]
    table = Table(box=None, pad_edge=False)
    for number in columns:
        table.add_column(Text(printable(header[number])), justify="left" if number in left else "right")
    for row in rows:
        table.add_row(*(Text(printable(row[number])) for number in columns))
    for line in Console(width=_UNLIMITED_WIDTH, height=1).render_lines(table, pad=False):
        say("".join(segment.text for segment in line).rstrip())


def optional(value: float | None, format: str) -> str:
    return "-" if value is None else f"{value:{format}}"


def say_arguments(trainer: str, text: str) -> None:
    # Lines of code are not indented, so that they can be pasted.
    say(f"\nArguments for {trainer}:\n" + (text if "\n" in text else f"  {text}"))
