"""Carries out `run`, `sweep`, `plan`, `tokenize` and `annotate`: the commands that work on a blend."""

import itertools
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import optional, print_json, print_table, say, tell, tell_some
from tokenblend.cli.progress import showing_progress
from tokenblend.cli.results import print_result, say_engine_and_store, say_unit, tell_warnings
from tokenblend.errors import BlendFileError, redact
from tokenblend.results import BlendPlan, BlendResult
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import load_spec
from tokenblend.spec.values import Unit
from tokenblend.wording import NOTABLE_EPOCHS, counted, short_bytes, short_count

if TYPE_CHECKING:
    from tokenblend.run.context import Context
    from tokenblend.run.locked import Locked

_OVERRIDES = (
    "target_tokens",
    "target_documents",
    "tokenizer",
    "output_dir",
    "store",
    "workers",
    "scheduler",
    "trust_code",
)


def _overrides(arguments: Namespace) -> dict[str, Any]:
    return {key: getattr(arguments, key, None) for key in _OVERRIDES}


def _blend(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    if bool(arguments.blend) == bool(arguments.config):
        raise BlendFileError(f"Name one blend file, as in `tokenblend {arguments.command} blend.yaml`.")
    return arguments.blend or arguments.config, _overrides(arguments)


def run(arguments: Namespace) -> int:
    if arguments.locked is not None:
        return _run_locked(arguments)
    if bool(arguments.blends) == bool(arguments.config):
        raise BlendFileError("Name one blend file or more, as in `tokenblend run blend.yaml`.")
    specs = [load_spec(blend, _overrides(arguments)) for blend in arguments.blends or [arguments.config]]
    for one, other in itertools.combinations(specs, 2):
        if one.blend.output_dir == other.blend.output_dir:
            raise BlendFileError(
                redact(f"{one.file} and {other.file} both publish to {one.blend.output_dir}, so one would replace ")
                + "the other. Give each its own `output_dir`."
            )
    return _launch_all(specs, arguments, arguments.only)


def _run_locked(arguments: Namespace) -> int:
    blends = [*arguments.blends, *filter(None, [arguments.config])]
    if arguments.target_tokens or arguments.target_documents or arguments.tokenizer or len(blends) > 1:
        raise BlendFileError(
            "--locked makes one version again as it was, so it takes no budget, no --tokenizer and at most "
            "one blend file. For other data, run the version's config.yaml without it."
        )
    from tokenblend.run.locked import open_locked

    today = load_spec(blends[0]) if blends else None
    spec, locked = open_locked(as_location(arguments.locked), _overrides(arguments), today)
    return _launch_all([spec], arguments, arguments.only, locked)


def sweep(arguments: Namespace) -> int:
    spec = load_spec(*_blend(arguments))
    from tokenblend.experiments.variants import as_sweep

    spec = as_sweep(spec, arguments.variants, arguments.weights, arguments.sweep_seed, arguments.around)
    return _launch_all([spec], arguments, [])


def _launch_all(specs: list[Spec], arguments: Namespace, only: list[str], locked: "Locked | None" = None) -> int:
    """Run the blends one after another, on one server. One that fails leaves the others to run."""
    from tokenblend.flows.server.embedded import stop_shared_server
    from tokenblend.run.context import make_context

    results: list[BlendResult] = []
    status = 0
    try:
        for context in [make_context(spec, only, arguments.force, locked=locked) for spec in specs]:
            if len(specs) > 1 and not arguments.json:
                say(("\n" if results else "") + f"== {context.spec.name}")
            try:
                results.append(_launch_and_print(context, arguments))
            except BlendFileError as mistake:
                if len(specs) == 1:
                    raise
                tell("error", [f"{context.spec.name}: {mistake}"])
                output_dir, status = redact(context.spec.blend.output_dir), 2
                results.append(
                    BlendResult(status="failed", tokens=0, output_dir=output_dir, sources=[], error=str(mistake))
                )
    finally:
        stop_shared_server()
    failed = any(result.status == "failed" for result in results)
    if arguments.json:
        print_json(results[0] if len(specs) == 1 else {"status": "failed" if failed else "complete", "blends": results})
    return status or int(failed)


def _launch_and_print(context: "Context", arguments: Namespace) -> BlendResult:
    from tokenblend.flows.launch import launch

    tell("warning", told := context.placement_warnings)  # while Ctrl-C still saves the work
    with showing_progress(context.progress, arguments.verbose):
        result = launch(context, arguments.verbose)
    if not arguments.json:
        print_result(result, context.spec, arguments.verbose)
    tell_warnings(replace(result, warnings=[one for one in result.warnings if one not in told]), arguments.verbose)
    if result.status == "failed":
        what = "The sweep is incomplete" if context.spec.sweep else "Nothing was published"
        what = "The version was published" if result.version else what
        _tell_errors(result, arguments.verbose)
        tell("note", [f"{what}. Finished work is kept for the next run."])
    return result


def _tell_errors(found: BlendResult | BlendPlan, verbose: bool) -> None:
    tell_some("error", [f"source {source.name}: {source.error}" for source in found.sources if source.error], verbose)
    tell("error", filter(None, [found.error]))


def plan(arguments: Namespace) -> int:
    blend, overrides = _blend(arguments)
    load_spec(blend, overrides)  # a mistake is found before the engine is imported
    from tokenblend.tools import plan as planning
    from tokenblend.versions.warnings import grouped_warnings

    found = planning.plan(blend, **overrides)
    unit = Unit(found.unit)
    rows = [
        (
            one.name,
            optional(one.weight, ".2%"),
            optional(one.cap, ","),
            "-"
            if one.error and not one.available_tokens
            else short_count(unit.of(one.available_tokens, one.available_documents)),
            optional(one.epochs and min(one.epochs, 1), ".1%"),
            optional(one.epochs and max(one.epochs, 1), ".2f"),  # as in `run`: passes over the prepared tokens
            f"{short_bytes(one.bytes_to_read)} of {short_bytes(one.input_bytes)}",
            "failed" if one.error else "yes" if one.cached else f"no: {one.reason}",
        )
        for one in found.sources
    ]
    would_fail = bool(found.error) or any(one.error for one in found.sources)
    if arguments.json:
        print_json(found)
    else:
        print_table(("source", "weight", "cap", "available", "used", "epochs", "to read", "cached"), rows, (0, 7))
        if found.stages:
            say()
            print_table(("stage", "source", "weight", "cap", "epochs so far"), _stage_rows(found), (0, 1))
        if found.teacher_tokens_to_compute:
            say()
            missing = [(one.name, short_count(one.teacher_tokens_to_compute)) for one in found.sources]
            print_table(("source", "teacher's tokens to compute"), missing)
        say()
        say_unit(found.unit)
        say_engine_and_store(found.engine, found.store)
        drawn = sum(one.available_tokens * (one.epochs or 0) for one in found.sources)
        outcome = f"The trainer would get about {short_count(drawn or found.tokens)} tokens"
        if any(one.epochs and one.epochs > NOTABLE_EPOCHS for one in found.sources):
            outcome += f", or {short_count(found.tokens)} before repeats"
        outcome += f". A run would read {short_bytes(found.bytes_to_read) if found.bytes_to_read else 'no input'}."
        if found.teacher_tokens_to_compute:
            tokens, size = short_count(found.teacher_tokens_to_compute), short_bytes(found.teacher_bytes)
            outcome += f" The teacher would compute {tokens} tokens, which take {size} in the store."
        say(f"\n{'A run would fail.' if would_fail else outcome}")
    groups = grouped_warnings(found.warnings, (one.name for one in found.sources))
    for group in groups:  # no kind is left out, since to warn is what a plan is for
        tell_some("warning", group, arguments.verbose, 2)
    _tell_errors(found, arguments.verbose)
    return int(would_fail)


def _stage_rows(found: BlendPlan) -> list[tuple[str, ...]]:
    return [
        (stage.name, one.name, f"{one.weight:.2%}", f"{one.cap:,}", optional(one.epochs and max(one.epochs, 1), ".2f"))
        for stage in found.stages
        for one in stage.sources
        if one.weight
    ]


def tokenize(arguments: Namespace) -> int:
    spec = load_spec(*_blend(arguments)).on_this_machine()
    from tokenblend.run.context import make_context
    from tokenblend.tools.warm import find_rank, warm

    rank, world_size = find_rank(arguments.rank, arguments.world_size)
    context = make_context(spec, arguments.only)
    with showing_progress({name: context.progress[name] for name in context.wanted}, arguments.verbose):
        errors = {name: str(error) for name, error in warm(context, rank, world_size).items()}
    chunks = {name: context.chunk_counts[name] for name in context.wanted}
    sources = [
        {
            "name": name,
            "chunks_tokenized": len(one.tokenized),
            "chunks_reused": one.reused,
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
            f"Rank {rank} of {world_size} tokenized {counted(made, 'chunk')}. When all ranks are done, "
            "`tokenblend run` publishes the blend."
        )
    tell("error", (f"source {name}: {error}" for name, error in errors.items()))
    return int(bool(errors))


def annotate(arguments: Namespace) -> int:
    spec = load_spec(*_blend(arguments)).on_this_machine()
    from tokenblend.experiments.variants import as_sweep
    from tokenblend.flows.ranks import annotate_share
    from tokenblend.run.context import make_context
    from tokenblend.tools.warm import find_rank

    rank, world_size = find_rank(arguments.rank, arguments.world_size)
    if arguments.variants or arguments.weights:
        spec = as_sweep(spec, arguments.variants, arguments.weights, arguments.sweep_seed, arguments.around)
    context = make_context(spec, arguments.only)
    with showing_progress({name: context.progress[name] for name in context.wanted}, arguments.verbose):
        errors = {name: str(error) for name, error in annotate_share(context, rank, world_size).items()}
    computed = context.teacher_work.computed_tokens
    sources = [
        {
            "name": name,
            "teacher_tokens_computed": sum(tokens for (_, source), tokens in computed.items() if source == name),
            "error": errors.get(name),
        }
        for name in context.wanted
    ]
    if arguments.json:
        print_json(
            {"status": "failed" if errors else "complete", "rank": rank, "world_size": world_size, "sources": sources}
        )
    else:
        say(
            f"Rank {rank} of {world_size} computed {computed.total():,} tokens. When all ranks are done, "
            f"`tokenblend {'sweep' if spec.sweep else 'run'}` publishes the blend."
        )
    tell("error", (f"source {name}: {error}" for name, error in errors.items()))
    return int(bool(errors))
