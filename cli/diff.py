"""Carries out `diff`."""

from argparse import Namespace
from collections.abc import Callable

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import optional, print_json, print_table, say, short_path, tell
from tokenblend.tools import diff as comparison
from tokenblend.versions.changes import SourceChange, SourceSize


def diff(arguments: Namespace) -> int:
    found = comparison.diff(as_location(arguments.a), as_location(arguments.b))
    if arguments.json:
        print_json(found)
    else:
        _print(found)
    tell("warning", found.warnings)
    return 0


def _print(found: comparison.Diff) -> None:
    for letter, side in (("A", found.a), ("B", found.b)):
        say(f"{letter}: {short_path(side.folder)}, {side.tokens:,} tokens, content id {side.content_id or 'none'}")
    say()
    header = [f"{column} {letter}" for column in ("weight", "tokens", "documents") for letter in "AB"]
    print_table(("source", *header, "in common"), map(_row, found.sources))
    if found.common_documents is not None:
        say(
            f"\nTraining documents in common: {found.common_documents:,}, of {found.a.documents:,} in A and "
            f"{found.b.documents:,} in B."
        )
        if found.a.valid_documents or found.b.valid_documents:
            say(
                f"Validation documents in common: {found.common_valid_documents:,}, of {found.a.valid_documents:,} "
                f"in A and {found.b.valid_documents:,} in B."
            )
    say("\nFrom A to B:" if found.changes else "\nThey are the same version.")
    for change in found.changes:
        say(f"  {change}")


def _row(source: SourceChange) -> list[str]:
    def both(value: Callable[[SourceSize], float], format: str) -> list[str]:
        return [optional(value(side) if side else None, format) for side in (source.a, source.b)]

    return [
        source.name,
        *both(lambda side: side.weight, ".2%"),
        *both(lambda side: side.tokens, ","),
        *both(lambda side: side.documents, ","),
        optional(source.common_documents, ","),
    ]
