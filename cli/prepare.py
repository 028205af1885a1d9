"""Carries out `run`, `plan` and `tokenize`: the commands that work on a blend."""

import shlex
from argparse import Namespace
from typing import Any

from tokenblend.cli.output import optional, print_json, print_table, say, tell
from tokenblend.cli.progress import showing_progress
from tokenblend.errors import BlendFailed, BlendFileError
from tokenblend.results import BlendResult
from tokenblend.spec.loading import load_spec
from tokenblend.wording import counted, short_bytes, short_count

_OVERRIDES = ("target_tokens", "tokenizer", "output_dir", "store", "workers", "scheduler")


def _blend(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    if bool(arguments.blend) == bool(arguments.config):
        raise BlendFileError(f"Name one blend file, as in `tokenblend {arguments.command} blend.yaml`.")
    return arguments.blend or arguments.config, {key: getattr(arguments, key, None) for key in _OVERRIDES}


def run(arguments: Namespace) -> int:
    spec = load_spec(*_blend(arguments))
    from tokenblend.flows.launch import launch
    from tokenblend.steps.context import make_context

    context = make_context(spec, arguments.only, arguments.force)
    with showing_progress(context.progress):
        result = launch(context, arguments.verbose)
    if arguments.json:
        print_json(result)
    else:
        _print_result(result)
    tell("warning", result.warnings)
    if result.status == "failed":
        tell("error", [f"{BlendFailed(result)}\nNothing was published. Finished work is kept for the next run."])
    return int(result.status == "failed")


def describe_changes(dropped: dict[str, int], truncated: int, repaired: int) -> str:
    changes = dropped | {"truncated": truncated, "repaired": repaired}
    return ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)


def _print_result(result: BlendResult) -> None:
    rows = [
        (
            one.name,
            one.status,
            optional(one.weight, ".2%"),
            optional(one.cap, ","),
            f"{one.tokens:,}",
            f"{one.trainable_tokens:,}",
            f"{one.documents:,}",
            optional(one.epochs, ".2f"),
            f"{one.held_out:,}",
            f"{one.chunks_tokenized:,}/{one.chunks_reused:,}",
            describe_changes(one.dropped, one.truncated, one.repaired),
        )
        for one in result.sources
    ]
    if rows:
        print_table(
            (
                "source",
                "status",
                "weight",
                "cap",
                "tokens",
                "trainable",
                "documents",
                "epochs",
                "held out",
                "chunks new/reused",
                "notes",
            ),
            rows,
            (0, 1, 10),
        )
    _print_exports(result)
    _say_engine(result.engine)
    if result.version:
        say(
            f"\n{'Published' if result.changed else 'Up to date:'} {result.tokens:,} tokens in {result.output_dir} "
            "(see report.html there)."
        )
    for name, export in result.exports.items():
        lost = export.truncated_tokens + export.dropped_tokens
        say(
            f"{name} holds {export.tokens:,} training tokens, {export.trainable_tokens:,} of them trainable"
            + (f"; {lost:,} more did not fit its rows." if lost else ".")
        )
    _print_arguments(result)


def _print_arguments(result: BlendResult) -> None:
    from tokenblend.formats.trainer_checks import main_arguments

    shown = main_arguments(result.trainer_arguments)
    for name, text in shown.items():
        # Lines of code are not indented, so that they can be pasted.
        say(f"\nArguments for {name}:\n" + (text if "\n" in text else f"  {text}"))
        if name in result.exports and (note := result.exports[name].note):
            say(note)
    if others := [name for name in result.trainer_arguments if name not in shown]:
        say(f"\n`tokenblend args {shlex.quote(result.output_dir)}` also gives those for {', '.join(others)}.")


def _print_exports(result: BlendResult) -> None:
    def lost(tokens: int, documents: int) -> str:
        return f"{tokens:,} from {counted(documents, 'document')}" if documents else "0"

    rows = [
        (
            name,
            one.name,
            f"{one.tokens:,}",
            f"{one.trainable_tokens:,}",
            lost(one.truncated_tokens, one.truncated),
            lost(one.dropped_tokens, one.dropped),
        )
        for name, export in result.exports.items()
        for one in export.sources
    ]
    if rows:
        say()
        print_table(("export", "source", "tokens", "trainable", "tokens cut off", "tokens dropped"), rows, (0, 1))


def _say_engine(engine: str | None) -> None:
    from tokenblend.report.engine import describe_engine

    if engine:
        say(f"\nEngine: {describe_engine(engine)}.")


def plan(arguments: Namespace) -> int:
    blend, overrides = _blend(arguments)
    load_spec(blend, overrides)  # a mistake is found before the engine is imported
    from tokenblend.tools import plan as planning

    found = planning.plan(blend, **overrides)
    rows = [
        (
            one.name,
            optional(one.weight, ".2%"),
            optional(one.cap, ","),
            "-" if one.error and not one.available_tokens else short_count(one.available_tokens),
            optional(one.epochs and min(one.epochs, 1), ".1%"),
            optional(one.epochs and max(one.epochs, 1), ".2f"),  # as in `run`: passes over the prepared tokens
            f"{short_bytes(one.bytes_to_read)} of {short_bytes(one.input_bytes)}",
            "failed" if one.error else "yes" if one.cached else f"no: {one.reason}",
        )
        for one in found.sources
    ]
    errors = [f"source {one.name}: {one.error}" for one in found.sources if one.error]
    errors += [found.error] if found.error else []
    if arguments.json:
        print_json(found)
    else:
        print_table(("source", "weight", "cap", "available", "used", "epochs", "to read", "cached"), rows, (0, 7))
        _say_engine(found.engine)
        outcome = f"About {short_count(found.tokens)} tokens, after reading {short_bytes(found.bytes_to_read)}."
        say(f"\n{'A run would fail.' if errors else outcome}")
    tell("warning", found.warnings)
    tell("error", errors)
    return int(bool(errors))


def tokenize(arguments: Namespace) -> int:
    spec = load_spec(*_blend(arguments)).on_this_machine()
    from tokenblend.steps.context import make_context
    from tokenblend.tools.warm import find_rank, warm

    rank, world_size = find_rank(arguments.rank, arguments.world_size)
    context = make_context(spec, arguments.only)
    with showing_progress({name: context.progress[name] for name in context.wanted}):
        errors = {name: str(error) for name, error in warm(context, rank, world_size).items()}
    chunks = {name: context.progress[name].chunks for name in context.wanted}
    sources = [
        {
            "name": name,
            "chunks_tokenized": len(one.tokenized),
            "chunks_reused": len(one.seen - one.tokenized),
            "error": errors.get(name),
        }
        for name, one in chunks.items()
    ]
    if arguments.json:
        print_json(
            {"status": "failed" if errors else "complete", "rank": rank, "world_size": world_size, "sources": sources}
        )
    else:
        made = sum(len(one.tokenized) for one in chunks.values())
        say(
            f"Rank {rank} of {world_size} tokenized {made:,} chunks. When all ranks are done, `tokenblend run` "
            "publishes the blend."
        )
    tell("error", (f"source {name}: {error}" for name, error in errors.items()))
    return int(bool(errors))
