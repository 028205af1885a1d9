"""Writes what `init` found as a blend file with comments."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from tokenblend.spec.loading import nearby
from tokenblend.spec.outputs import Outputs
from tokenblend.spec.values import Unit
from tokenblend.tools.init.found import RECORD_KINDS, Benchmarks, FoundSource, Skipped
from tokenblend.wording import counted, short_bytes, short_count, some_of

DESCRIBED = {
    "text": "Texts",
    "chat": "Conversations. Only the assistant's turns are trained on",
    "alpaca": "Instructions in Alpaca's layout. Only the responses are trained on",
    "pairs": "Prompts and responses. Only the responses are trained on",
    "tokens": "Token shards",
    "prompts": "Prompts alone. The model that is trained writes the answers",
    "preference": "Preference pairs",
    "kto": "Answers that are labelled as good or bad",
}
_CHOICES = {
    "prompt_format": "chat uses the tokenizer's chat template; plain keeps the texts as they are",
    "text_unit": "what one document is: file, paragraph or line",
}
_MOST_SKIPPED = 20


def blend_text(
    top: dict[str, Any],
    why: str,
    sources: list[FoundSource],
    benchmarks: Benchmarks,
    skipped: list[Skipped],
    folder: str,
) -> str:
    """`why` is the comment on the tokenizer. Paths are written as seen from `folder`."""
    total = sum(source.tokens for source in sources)
    lines = [
        "# Written by `tokenblend init`. `tokenblend plan` shows what it would do, and `tokenblend run` does it.",
        "",
        *_comment(why),
        f"tokenizer: {_scalar(_relative_name(top['tokenizer'], folder))}",
        *([f"chat_template: {_scalar(top['chat_template'])}"] if "chat_template" in top else []),
        f"output_dir: {_scalar(top['output_dir'])}",
        "",
        *_comment(f"The formats to write, of: {', '.join(Outputs.model_fields)}."),
        *_comment("Megatron reads no loss mask, and would train on prompts too." if "hf" in top["outputs"] else ""),
        f"outputs: {yaml.safe_dump(top['outputs'], default_flow_style=True, width=1 << 30).strip()}",
        "",
        *_budget_lines(sources),
        "",
        *_benchmark_lines(benchmarks, folder),
        "# Without weights, each source counts by its size. To choose the mix, give every source a `weight`.",
        "sources:",
    ]
    for source in sources:
        lines += [*_source_lines(source, total, folder), ""]
    for left_out in skipped[:_MOST_SKIPPED]:
        lines += _comment(
            f"Skipped {some_of((_relative(path, folder) for path in left_out.paths), 3)}: {left_out.reason}."
        )
    return "\n".join(lines).rstrip() + "\n"


def _budget_lines(sources: list[FoundSource]) -> Iterator[str]:
    """Prompts and judged answers are counted by the record."""
    unit = Unit.DOCUMENTS if sources[0].kind in RECORD_KINDS else Unit.TOKENS
    total = sum(unit.of(source.tokens, source.documents) for source in sources)
    yield f"# Without a budget, all of the data is taken: about {short_count(total)} {unit}."
    yield f"# {unit.key}: {max(total // 2, 1) if total < 2000 else short_count(float(f'{total / 2:.0e}'))}"


def _benchmark_lines(benchmarks: Benchmarks, folder: str) -> list[str]:
    if not benchmarks.entries:
        return []
    lines = ["decontaminate:"]
    for entry in benchmarks.entries:
        first, *rest = _key_lines(entry, "    ", folder)
        lines += [f"  - {first.lstrip()}", *rest]
    said = f"A document that holds an item of this evaluation data is left out. {benchmarks.why_off}"
    return [*_comment(said), *(f"# {line}" if benchmarks.why_off else line for line in lines), ""]


def _source_lines(source: FoundSource, total: int, folder: str) -> Iterator[str]:
    size = f"{counted(source.files, 'file')}, {short_bytes(source.input_bytes)}"
    yield from _comment(f"{DESCRIBED[source.kind]}. {size}, about {short_count(source.tokens)} tokens.", "  ")
    for note in source.notes:
        yield from _comment(note, "  ")
    if not source.has_validation and not source.is_export:
        yield from _comment("It has too few different documents to hold some out for validation.", "  ")
    if source.other_fields:
        yield from _comment(f"Fields that are not read: {some_of(source.other_fields, 12)}.", "  ")
    yield f"  - name: {_scalar(source.name)}"
    yield from _key_lines(source.keys, "    ", folder)
    yield f"    # weight: {max(100 * source.tokens / max(total, 1), 0.001):.3g}"


def _key_lines(keys: dict[str, Any], indent: str, folder: str) -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from _key_lines(value, f"{indent}  ", folder)
        elif isinstance(value, list):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_scalar(_relative(path, folder))}" for path in value)
        else:
            value = _relative(value, folder) if key == "path" else value
            value = _relative_name(value, folder) if key in ("hf_dataset", "tokenized_with") else value
            yield f"{indent}{key}: {_scalar(value)}" + (f"  # {_CHOICES[key]}" if key in _CHOICES else "")


def _relative(path: str, folder: str) -> str:
    """Write a path below the blend file, or one step up, from there, so that the two can move together."""
    if not path.startswith("/") or (relative := nearby(path, folder)) is None:
        return path
    return f"./{relative}" if relative.startswith("~") else relative


def _relative_name(name: str, folder: str) -> str:
    """The same for a value that could also be a Hub id."""
    relative = _relative(name, folder)
    return relative if relative == name or relative.startswith(".") else f"./{relative}"


def _scalar(value: str | float) -> str:
    """Quote whatever is not plainly a word or a path, so that it stays text."""
    if not isinstance(value, str):
        return str(value)
    if re.fullmatch(r"[\w./][\w./*=-]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30).strip()


def _comment(text: str, indent: str = "") -> list[str]:
    legible = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in " ".join(text.split())
    )
    prefix = f"{indent}# "
    return textwrap.wrap(
        legible, 118, initial_indent=prefix, subsequent_indent=prefix, break_long_words=False, break_on_hyphens=False
    )
