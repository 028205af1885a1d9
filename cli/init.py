"""Carries out `init`."""

import shlex
import textwrap
from argparse import Namespace

from tokenblend.cli.output import print_json, print_table, say, short_path, tell, tell_some
from tokenblend.report.decoding import with_brackets
from tokenblend.spec.source_options import PART_KEYS
from tokenblend.tools.init import draft
from tokenblend.tools.init.found import FoundSource
from tokenblend.wording import short_bytes, short_count, some_of

_SAMPLE_CHARS = 320
_READING_KEYS = (*PART_KEYS, "text_unit", "format")


def init(arguments: Namespace) -> int:
    found = draft.init(arguments.paths, arguments.output, arguments.tokenizer)
    if arguments.json:
        print_json(found)
    elif found.file:
        _print_sources(found.sources)
    skipped = [f"{some_of(map(short_path, skip.paths), 3)}: {skip.reason}." for skip in found.skipped]
    tell_some("skipped", skipped, arguments.verbose, 8)
    tell("warning", found.warnings)
    if not found.file:
        tell("error", ["Nothing there can be a source, so no blend file was written."])
    elif not arguments.json:
        shown = short_path(found.file)
        if found.decontaminate:
            names = some_of(entry["name"] for entry in found.decontaminate)
            say(f"\n`decontaminate` keeps the items of {names} out of training.")
        note = "" if arguments.tokenizer else " Replace that with your model's."
        say(f"\nWrote {shown}, with the tokenizer {found.tokenizer}.{note}")
        say(f"Next: tokenblend run {shlex.quote(shown)}")
    return int(not found.file)


def _print_sources(sources: list[FoundSource]) -> None:
    rows = [
        (
            source.name,
            source.kind,
            f"{source.files:,}",
            short_bytes(source.input_bytes),
            short_count(source.tokens),
            "yes" if source.has_validation else "no",
            ", ".join(_reading(key, source.keys[key]) for key in _READING_KEYS if key in source.keys),
        )
        for source in sources
    ]
    print_table(("source", "kind", "files", "size", "tokens", "validation", "read from"), rows, (0, 1, 5, 6))
    for source in sources:
        if source.sample:
            text, half = with_brackets(source.sample), _SAMPLE_CHARS // 2
            text = text if len(text) <= _SAMPLE_CHARS else f"{text[:half]} \u2026 {text[-half:]}"
            masked = "" if all(part.trained for part in source.sample.stretches) else " (\u27e6not trained on\u27e7)"
            say(f"\nFirst document of {source.name}{masked}:\n{textwrap.indent(text.rstrip(), '  ')}")


def _reading(key: str, value: str) -> str:
    if key.endswith("_template"):
        return f"a {key.replace('_', ' ')}"
    return f"each {value}" if key == "text_unit" else value
