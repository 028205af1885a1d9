"""Prints what a run has made."""

import shlex
from collections.abc import Mapping, Sequence

from tokenblend.cli.output import optional, print_table, say, say_arguments
from tokenblend.export.formats.advice import is_withheld
from tokenblend.export.trainers import main_outputs
from tokenblend.results import BlendResult, ExportResult, SourceResult
from tokenblend.spec.model import Blend
from tokenblend.wording import NOTABLE_EPOCHS, counted

_MOST_SHOWN_VARIANTS, _MOST_SHOWN_SOURCES = 16, 8


def describe_notes(dropped: dict[str, int], truncated: int, repaired: int) -> str:
    counts = dropped | {"truncated": truncated, "repaired": repaired}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def print_result(result: BlendResult, blend: Blend) -> None:
    for stage in result.stages:
        say(f"Stage {stage.name}")
        _print_sources(stage.sources, stage.exports)
        say()
    if not result.stages:
        _print_sources(result.sources, result.exports)
        say()
    say_unit(result.unit)
    say_engine_and_store(result.engine, result.store)
    verb = "Published" if result.changed else "Up to date:"
    if result.changes:
        say("\nChanges from the version before:" + "".join(f"\n  {change}" for change in result.changes))
    if result.version:
        say(f"\n{verb} {result.tokens:,} tokens in {result.output_dir} (see report.html there).")
        if any(source.epochs and source.epochs > NOTABLE_EPOCHS for source in result.sources):
            say("Each is counted once. The trainer sees more, since some sources repeat.")
        say(f"Content id: {result.content_id}")
        first = result.stages[0] if result.stages else result
        arguments = first.trainer_arguments
        main = main_outputs(blend, first.exports)
        _print_arguments(result.trainer_arguments, main, result.exports, "")
        for stage in result.stages:
            _print_arguments(stage.trainer_arguments, main, stage.exports, f" in stage {stage.name}")
        if others := [name for name in arguments if name not in main and not is_withheld(arguments[name])]:
            say(f"\n`tokenblend args {shlex.quote(result.output_dir)}` also gives those for {', '.join(others)}.")
    if result.variants:
        _print_variants(result)
        say(f"\n{verb} {counted(len(result.variants), 'variant')} in {result.output_dir}.")
        say("report.html there compares them. index.json has each one's trainer arguments and a seed for its model.")
        say("For a job array, arguments/ has a line for each.")
        say(f"After training: tokenblend fit {shlex.quote(f'{result.output_dir}/weights.csv')} LOSSES.csv")


def say_unit(unit: str) -> None:
    if unit != "tokens":
        say(f"Weights, caps and epochs count {unit}.")


def say_engine_and_store(engine: str | None, store: str | None) -> None:
    from tokenblend.report.engine import describe_engine

    if engine:
        say(f"Engine: {describe_engine(engine)}.")
    say(f"Store: {store}")


def _print_sources(sources: Sequence[SourceResult], exports: Mapping[str, ExportResult]) -> None:
    header = ("source", "status", "weight", "cap", "tokens", "trainable", "documents", "epochs", "held out")
    rows = [
        (
            source.name,
            source.status,
            optional(source.weight, ".2%"),
            optional(source.cap, ","),
            f"{source.tokens:,}",
            f"{source.trainable_tokens:,}",
            f"{source.documents:,}",
            optional(source.epochs, ".2f"),
            f"{source.held_out:,}",
            f"{source.chunks_tokenized:,}/{source.chunks_reused:,}",
            describe_notes(source.dropped, source.truncated, source.repaired),
        )
        for source in sources
    ]
    if rows:
        print_table((*header, "chunks new/reused", "notes"), rows, (0, 1, 10))
    if scored := sum(source.documents_scored for source in sources):
        say(f"Scored {counted(scored, 'document')}.")
    if any(source.teacher_tokens_computed or source.teacher_tokens_reused for source in sources):
        say()
        counts = [(source.name, source.teacher_tokens_computed, source.teacher_tokens_reused) for source in sources]
        teacher_rows = [(name, f"{computed:,}", f"{reused:,}") for name, computed, reused in counts]
        print_table(("source", "teacher's tokens computed", "reused"), teacher_rows)
    _print_exports(exports)


def _print_exports(exports: Mapping[str, ExportResult]) -> None:
    def lost(tokens: int, documents: int) -> str:
        return f"{tokens:,} from {counted(documents, 'document')}" if documents else "0"

    rows = [
        (
            name,
            source.name,
            f"{source.documents:,}",
            f"{source.tokens:,}",
            f"{source.trainable_tokens:,}",
            lost(source.truncated_tokens, source.truncated),
            lost(source.dropped_tokens, source.dropped),
        )
        for name, export in exports.items()
        for source in export.sources
    ]
    if rows:
        say()
        print_table(
            ("export", "source", "documents", "tokens", "trainable", "tokens cut off", "tokens dropped"), rows, (0, 1)
        )


def _print_arguments(
    arguments: Mapping[str, str], main: list[str], exports: Mapping[str, ExportResult], where: str
) -> None:
    for name, export in exports.items():
        lost = export.truncated_tokens + export.dropped_tokens
        say(
            f"{name}{where} holds {export.tokens:,} training tokens, {export.trainable_tokens:,} of them trainable"
            + (f"; {lost:,} more did not fit its rows." if lost else ".")
        )
    for name in (name for name in main if name in arguments):
        say_arguments(name + where, arguments[name])
        if name in exports and (note := exports[name].note):
            say(note)


def _print_variants(result: BlendResult) -> None:
    names = [source.name for source in result.sources[:_MOST_SHOWN_SOURCES]]
    shown = result.variants[:_MOST_SHOWN_VARIANTS]
    rows = []
    for variant in shown:
        label = f"{variant.name} (baseline)" if variant.is_baseline else variant.name
        rows.append((label, *(f"{variant.weights.get(name, 0):.2%}" for name in names)))
    say()
    print_table(("variant", *names), rows)
    if (len(names), len(shown)) != (len(result.sources), len(result.variants)):
        say("... weights.csv has them all.")
