"""Carries out `verify` and `inspect`: the commands that look at data and change nothing."""

import os
import textwrap
from argparse import Namespace
from collections.abc import Sequence

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import optional, print_json, print_table, say, short_path, tell
from tokenblend.cli.results import describe_notes
from tokenblend.errors import BlendFileError, redact
from tokenblend.report.decoding import with_brackets
from tokenblend.tools import inspect as inspection
from tokenblend.tools import verify as verification
from tokenblend.tools.preview import SourcePreview, is_blend_file, preview
from tokenblend.wording import counted, short_bytes, some_of

_SCORED_CHARS = 120


def verify(arguments: Namespace) -> int:
    verdict = verification.verify(as_location(arguments.dir))
    if arguments.json:
        print_json(verdict)
    elif not verdict.problems:
        stages = f", with its stages {some_of(verdict.stages, 20)}," if verdict.stages else ""
        say(f"Version {verdict.version}{stages} is intact: {verdict.files} files, {short_bytes(verdict.size_bytes)}.")
        if verdict.outside_files:
            say(
                f"{verdict.outside_files} of them ({short_bytes(verdict.outside_bytes)}) lie outside this folder. Its "
                f"store is {short_path(verdict.store)}.\n`tokenblend copy` makes a folder that holds everything."
            )
        else:
            say("All of them lie in this folder.")
    tell("warning", verdict.warnings)
    tell("error", map(redact, verdict.problems))
    tell("fix", filter(None, [verdict.fix]))
    return int(bool(verdict.problems))


def inspect(arguments: Namespace) -> int:
    if is_blend_file(arguments.target):
        return _inspect_blend_file(arguments)
    if arguments.only or arguments.store:
        raise BlendFileError(f"--only and --store go with a blend file, and {redact(arguments.target)} is none.")
    tokenizer = arguments.tokenizer
    tokenizer = as_location(tokenizer) if tokenizer and os.path.exists(os.path.expanduser(tokenizer)) else tokenizer
    found = inspection.inspect(as_location(arguments.target), arguments.samples, tokenizer)
    if arguments.json:
        print_json({"datasets": found})
        return 0
    rows = [
        (dataset.name, dataset.format, optional(dataset.tokens, ","), optional(dataset.documents, ","))
        for dataset in found
    ]
    print_table(("dataset", "format", "tokens", "documents"), rows, (0, 1))
    teacher_rows = [
        (dataset.name, f"{dataset.teacher_loss:.3f}", f"{dataset.teacher_kept_mass:.1%}")
        for dataset in found
        if dataset.teacher_loss is not None
    ]
    if teacher_rows:
        say()
        print_table(("dataset", "teacher's loss", "mass kept"), teacher_rows)
    _print_scores(found)
    _print_samples(found)
    return 0


def _inspect_blend_file(arguments: Namespace) -> int:
    overrides = {"tokenizer": arguments.tokenizer, "store": arguments.store, "trust_code": arguments.trust_code}
    found = preview(arguments.target, arguments.samples, arguments.only, overrides)
    if arguments.json:
        print_json({"datasets": found})
    else:
        rows = [
            (
                source.name,
                *(f"{count:,}" for count in (source.records, source.documents, source.tokens, source.trainable_tokens)),
                describe_notes(source.dropped, source.truncated, source.repaired),
            )
            for source in found
        ]
        print_table(("source", "records read", "documents", "tokens", "trainable", "notes"), rows, (0, 5))
        say("\nThese counts are of each source's first records. Nothing was published.")
        _print_scores(found)
        _print_samples(found)
    tell("warning", (f"{source.name}: {warning}" for source in found for warning in source.warnings))
    tell("error", (f"source {source.name}: {source.error}" for source in found if source.error))
    return int(any(source.error for source in found))


def _print_scores(found: Sequence[inspection.Inspected | SourcePreview]) -> None:
    for dataset in found:
        for score in dataset.scores:
            say(f"\n{dataset.name}, {score.name}: {score.kept:,} of {counted(score.documents, 'document')} kept")
            percentiles = [f"{value:.4g}" for value in score.percentiles]
            print_table(("lowest", *(f"{percent}%" for percent in score.PERCENTS[1:-1]), "highest"), [percentiles], ())
            for document in score.examples:
                verdict, text = "kept" if document.is_kept else "dropped", " ".join(document.text.split())
                say(f"  {document.part}, {document.score:.6g}, {verdict}: {text[:_SCORED_CHARS]}")


def _print_samples(found: Sequence[inspection.Inspected | SourcePreview]) -> None:
    if any(not stretch.trained for dataset in found for sample in dataset.samples for stretch in sample.stretches):
        say("\n\u27e6Text in these brackets\u27e7 is masked.")
    for dataset in found:
        for sample in dataset.samples:
            size = "" if sample.tokens is None else f", {counted(sample.tokens, 'token')}"
            say(f"\n{dataset.name}{size}:\n{textwrap.indent(with_brackets(sample), '  ')}")
