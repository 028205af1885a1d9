"""Plain tables and JSON for stdout."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Documents and file names must not be able to steer the terminal."""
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
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        cells = (
            cell.ljust(width) if n in left else cell.rjust(width)
            for n, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        say("  ".join(cells).rstrip())


def optional(value: float | None, format: str) -> str:
    return "-" if value is None else f"{value:{format}}"
