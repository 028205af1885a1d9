"""Turns the outcome of a run's steps into the result that users get."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from tokenblend.errors import TokenblendError, redact
from tokenblend.formats.trainer_checks import trainer_arguments
from tokenblend.report.exports import export_results
from tokenblend.results import BlendResult, SourceResult
from tokenblend.steps.assemble import Published
from tokenblend.steps.context import Context
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.source import ResolvedSource
from tokenblend.store.manifest import SourceRecord
from tokenblend.wording import some_of


@dataclass(frozen=True)
class Outcome:
    blend: ResolvedBlend | None = None
    merged: Mapping[str, MergedSource] = field(default_factory=dict)
    failures: Mapping[str, TokenblendError] = field(default_factory=dict)
    """By source."""
    published: Published | None = None
    error: TokenblendError | None = None
    """A failure that belongs to no single source."""


def result_of(context: Context, outcome: Outcome) -> BlendResult:
    spec, published = context.spec, outcome.published
    records = {record.name: record for record in published.manifest.sources} if published else {}
    ended = [name for name in spec.sources if name in outcome.merged or name in outcome.failures]
    sources = [_source(context, outcome, name, records.get(name)) for name in ended]
    warnings = list(_input_warnings(outcome))
    failed = bool(outcome.error or outcome.failures)
    arguments = {}
    if published:
        warnings += published.warnings
        arguments = trainer_arguments(published.manifest, spec.blend, redact(published.folder.url))
    elif not failed:
        undone = (name for name in spec.sources if name not in outcome.merged)
        warnings.append(f"Nothing was published, because these sources are not prepared yet: {some_of(undone)}.")
    return BlendResult(
        status="failed" if failed else "complete",
        tokens=sum(source.tokens for source in sources),
        output_dir=redact(spec.blend.output_dir),
        sources=sources,
        warnings=warnings,
        version=published.manifest.version if published else None,
        changed=bool(published and published.changed),
        trainer_arguments=arguments,
        error=str(outcome.error) if outcome.error else None,
        engine=outcome.blend.engine if outcome.blend else None,
        exports=export_results(published.manifest) if published else {},
    )


def _input_warnings(outcome: Outcome) -> Iterator[str]:
    yield from outcome.blend.rules.warnings if outcome.blend else ()
    for name, listed in outcome.blend.sources.items() if outcome.blend else ():
        resolved = outcome.merged[name].tokenized.resolved if name in outcome.merged else listed
        if isinstance(resolved, ResolvedSource):
            yield from (f"{name}: {warning}" for warning in resolved.listing.warnings)


def _source(context: Context, outcome: Outcome, name: str, record: SourceRecord | None) -> SourceResult:
    assert outcome.blend
    share, cap, chunks = outcome.blend.shares.get(name), outcome.blend.caps.get(name), context.progress[name].chunks
    weight = float(share) if share else None
    if name in outcome.failures:
        return SourceResult(
            name=name,
            status="failed",
            weight=weight,
            cap=cap,
            chunks_tokenized=len(chunks.tokenized),
            chunks_reused=len(chunks.seen - chunks.tokenized),
            error=str(outcome.failures[name]),
        )
    merged = outcome.merged[name]
    tokenized, folder = merged.tokenized.record, redact(context.store.root.path(merged.record.name))
    return SourceResult(
        name=name,
        status="cached" if merged.cached and merged.tokenized.cached else "complete",
        weight=record.weight if record else weight,
        cap=cap,
        epochs=record.epochs if record else cap and cap / tokenized.counts.tokens,
        chunks_tokenized=len(chunks.tokenized),
        chunks_reused=(len(chunks.seen) or tokenized.chunk_count) - len(chunks.tokenized),
        trainable_tokens=sum(part.trainable_tokens for part in merged.record.train),
        train=[f"{folder}/{part.name}" for part in merged.record.train],
        valid=[f"{folder}/{part.name}" for part in merged.record.valid],
        **msgspec.structs.asdict(tokenized.counts),
    )
