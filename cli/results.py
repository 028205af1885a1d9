"""Prints what a run has made: a table, what its trainer gets, that trainer's snippet, and the worst warnings."""

import shlex
from collections.abc import Mapping, Sequence

from tokenblend.cli.output import optional, print_table, say, say_arguments, short_path, tell
from tokenblend.export.formats.advice import is_withheld, snippets_of
from tokenblend.export.trainers import main_outputs
from tokenblend.results import BlendResult, ExportedSource, SourceResult, StageResult
from tokenblend.spec.checked import Spec
from tokenblend.wording import NOTABLE_EPOCHS, counted, some_of

_MOST_MIXES, _MOST_SOURCES_OF_A_MIX = 16, 8


def describe_notes(dropped: dict[str, int], truncated: int, repaired: int) -> str:
    counts = dropped | {"truncated": truncated, "repaired": repaired}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def print_result(result: BlendResult, spec: Spec, verbose: bool = False) -> None:
    if verbose or not result.variants:
        _print_sources(result.sources)
    _print_teacher(result.sources)
    if result.variants:
        mixes = {one.name + " (baseline)" * one.is_baseline: one.weights for one in result.variants}
        _print_mixes("variant", mixes, result.sources, verbose)
    elif result.stages and result.version:
        mixes = {stage.name: {one.name: one.weight or 0 for one in stage.sources} for stage in result.stages}
        _print_mixes("stage", mixes, result.sources, verbose)
    if result.changes:
        say("Changes from the version before:" + "".join(f"\n  {change}" for change in result.changes) + "\n")
    if result.version:
        _print_version(result, spec)
    elif result.variants:
        _print_sweep(result, spec)


def tell_warnings(result: BlendResult, verbose: bool) -> None:
    from tokenblend.versions.warnings import few_warnings

    told, untold = (result.warnings, 0) if verbose else few_warnings(result)
    tell("warning", told)
    if untold:
        tell("note", [f"--verbose also shows {counted(untold, 'lesser kind')} of warning."])


def say_unit(unit: str) -> None:
    if unit != "tokens":
        say(f"Weights, caps and epochs count {unit}.")


def say_engine_and_store(engine: str | None, store: str | None, work: str = "") -> None:
    from tokenblend.report.engine import describe_engine

    say((f"Engine: {describe_engine(engine)}. " if engine else "") + f"{work}Store: {short_path(store or '')}")


def _say_work(result: BlendResult) -> None:
    new, reused, scored = (
        sum(getattr(source, count) for source in result.sources)
        for count in ("chunks_tokenized", "chunks_reused", "documents_scored")
    )
    work = f"Tokenized {counted(new, 'chunk')} and reused {reused:,}. "
    say_unit(result.unit)
    say_engine_and_store(result.engine, result.store, work + f"Scored {counted(scored, 'document')}. " * bool(scored))


def _print_sources(sources: Sequence[SourceResult]) -> None:
    """Leave out the columns that would say nothing."""
    is_capped = any(source.cap is not None for source in sources)
    is_masked = any(source.trainable_tokens != source.tokens for source in sources)
    holds_out = any(source.held_out for source in sources)
    header = ("source", "status", "weight", "cap", "tokens", "trainable", "documents", "epochs", "held out", "notes")
    rows = [
        (
            source.name,
            source.status,
            optional(source.weight, ".2%"),
            optional(source.cap, ",") if is_capped else "",
            f"{source.tokens:,}",
            f"{source.trainable_tokens:,}" if is_masked else "",
            f"{source.documents:,}",
            optional(source.epochs, ".2f"),
            f"{source.held_out:,}" if holds_out else "",
            describe_notes(source.dropped, source.truncated, source.repaired),
        )
        for source in sources
    ]
    if rows:
        print_table(header, rows, (0, 1, 9))
        say()


def _print_teacher(sources: Sequence[SourceResult]) -> None:
    if any(source.teacher_tokens_computed or source.teacher_tokens_reused for source in sources):
        rows = [(one.name, f"{one.teacher_tokens_computed:,}", f"{one.teacher_tokens_reused:,}") for one in sources]
        print_table(("source", "teacher's tokens computed", "reused"), rows)
        say()


def _print_mixes(
    kind: str, mixes: Mapping[str, Mapping[str, float]], sources: Sequence[SourceResult], verbose: bool
) -> None:
    names = [source.name for source in sources][: None if verbose else _MOST_SOURCES_OF_A_MIX]
    shown = list(mixes)[: None if verbose else _MOST_MIXES]
    print_table((kind, *names), [(mix, *(f"{mixes[mix].get(name, 0):.2%}" for name in names)) for mix in shown])
    if (len(names), len(shown)) != (len(sources), len(mixes)):
        say(f"--verbose shows all {counted(len(mixes), kind)} and {counted(len(sources), 'source')}.")
    say()


def _print_version(result: BlendResult, spec: Spec) -> None:
    parts: Sequence[BlendResult | StageResult] = result.stages or [result]
    outputs, folder = [_asked_outputs(spec, part)[0] for part in parts], short_path(result.output_dir)
    exported: dict[str, list[ExportedSource]] = {}
    tokens = trainable = 0
    for part, output in zip(parts, outputs, strict=True):
        if output in part.exports:  # its files hold the repeats, and lack what was cut
            exported.setdefault(output, []).extend(sources := part.exports[output].sources)
            tokens += sum(source.tokens for source in sources)
            trainable += sum(source.trainable_tokens for source in sources)
        else:  # the trainer draws by the weights
            drawn = sum(source.drawn_tokens for source in part.sources)
            tokens, trainable = tokens + drawn, trainable + drawn
    for output, sources in exported.items():
        _print_losses(output, sources)

    amount = counted(tokens, "token")
    if set(outputs) == {"records"}:
        amount = f"{counted(sum(source.documents for source in exported['records']), 'record')} ({amount})"
    else:
        amount += f" ({trainable:,} trainable)" * (trainable != tokens) + f" for {' and '.join(dict.fromkeys(outputs))}"
    stages = f" over {counted(len(parts), 'stage')}" if result.stages else ""
    say(f"{'Published' if result.changed else 'Up to date:'} {amount}{stages} in {folder}.")
    if any(source.epochs and source.epochs > NOTABLE_EPOCHS for source in result.sources):
        say(f"That counts repeats: {result.tokens:,} tokens were prepared.")
    say(f"Report: {folder}/report.html. Content id: {result.content_id}")
    _say_work(result)
    _print_snippet(result, spec)


def _asked_outputs(spec: Spec, part: BlendResult | StageResult) -> list[str]:
    """Give them in the file's order. Stages differ where only some have masks, which the default output lacks."""
    return sorted(main_outputs(spec.blend, part.exports), key=lambda name: [*spec.listed_outputs, name].index(name))


def _print_snippet(result: BlendResult, spec: Spec) -> None:
    first: BlendResult | StageResult = result.stages[0] if result.stages else result
    output, *also_asked = _asked_outputs(spec, first)
    snippets = snippets_of(first.trainer_arguments)
    say_arguments(output + (f" in stage {result.stages[0].name}" if result.stages else ""), snippets[output])
    if output in first.exports and (note := first.exports[output].note):
        say(note)

    later: dict[str, list[str]] = {}
    for stage in result.stages[1:]:
        later.setdefault(_asked_outputs(spec, stage)[0], []).append(stage.name)
    command = f"tokenblend args {shlex.quote(short_path(result.output_dir))} --for"
    hints = [f"For stage {some_of(stages, 3)}: {command} {name}" for name, stages in later.items()]
    names = dict.fromkeys([*also_asked, *snippets])
    if others := [name for name in names if name != output and not is_withheld(snippets[name])]:
        hints.append(f"For another trainer ({', '.join(others)}): {command} NAME")
    if hints:
        say("\n" + "\n".join(hints))


def _print_losses(output: str, exported: Sequence[ExportedSource]) -> None:
    def lost(tokens: int, documents: int) -> str:
        return f"{tokens:,} from {counted(documents, 'document')}" if documents else ""

    rows = []
    for name in dict.fromkeys(one.name for one in exported if one.truncated or one.dropped):
        stages = [one for one in exported if one.name == name]
        cut_off = lost(sum(one.truncated_tokens for one in stages), sum(one.truncated for one in stages))
        rows.append(
            (name, cut_off, lost(sum(one.dropped_tokens for one in stages), sum(one.dropped for one in stages)))
        )
    if rows:
        print_table((f"too long for {output}", "tokens cut off", "tokens dropped"), rows)
        say()


def _print_sweep(result: BlendResult, spec: Spec) -> None:
    verb, folder = "Published" if result.changed else "Up to date:", short_path(result.output_dir)
    budget = f" with a budget of {spec.blend.target:,} {result.unit}" if spec.blend.target else ""
    say(f"{verb} {counted(len(result.variants), 'variant')}{budget} in {folder}.")
    say(f"Report: {folder}/report.html")
    _say_work(result)
    say(f"\nTo train one: tokenblend args {shlex.quote(short_path(result.variants[0].output_dir))}")
    say(f"To train all: {folder}/index.json has each one's arguments and its model's seed.")
    if any(text.startswith("-") and "\n" not in text for text in result.variants[0].trainer_arguments.values()):
        say(f"For a job array: the files in {folder}/arguments have a line for each.")
    say(f"After training: tokenblend fit {shlex.quote(f'{folder}/weights.csv')} LOSSES.csv")
