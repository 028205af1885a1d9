"""How far a run's steps got, and the result that users get of that."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from tokenblend.errors import TokenblendError, redact
from tokenblend.experiments.sweep import Indexed
from tokenblend.experiments.sweep_index import Entry
from tokenblend.export.formats.megatron import with_phases
from tokenblend.export.merge import MergedSource
from tokenblend.export.trainers import carries_masks, main_outputs, trainer_arguments
from tokenblend.fs.folder import Folder
from tokenblend.report.exports import export_results
from tokenblend.results import BlendResult, SourceResult, StageResult, VariantResult
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.checked import Spec
from tokenblend.store.layout import SWEEP, version_name
from tokenblend.store.manifest import SourceRecord
from tokenblend.versions.warnings import Concern, named_warnings, worst_first
from tokenblend.versions.write import Published
from tokenblend.wording import some_of

_MOST_OF_VARIANTS = 5


@dataclass
class Outcome:
    spec: Spec
    blend: ResolvedBlend | None = None
    resolved: ResolvedBlend | None = None
    """The blend before any step revised its budget."""
    selected: SelectedBlend | None = None
    merged: dict[str, MergedSource] = field(default_factory=dict)
    failures: dict[str, TokenblendError] = field(default_factory=dict)
    new_chunks: dict[str, int] = field(default_factory=dict)
    """These three are by source."""
    published: Published | None = None
    error: TokenblendError | None = None
    """A failure that belongs to no single source."""
    parts: dict[str, "Outcome"] = field(default_factory=dict)
    """Its stages, or a sweep's variants."""
    indexed: Indexed | None = None
    """None until a sweep has written its index."""

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.failures) or any(part.has_failed for part in self.parts.values())

    @contextlib.contextmanager
    def noting_error(self) -> Iterator[None]:
        try:
            yield
        except TokenblendError as error:
            logging.getLogger(__name__).debug("%s", error.trace)
            self.error = error


def result_of(context: Context, outcome: Outcome) -> BlendResult:
    outcome = replace(outcome, published=outcome.published or _half_published(context))
    spec, published = context.spec, outcome.published
    stages = [_stage(context, part) for part in outcome.parts.values()] if spec.stages else []
    sources = _over_stages(context, outcome, stages) if spec.stages else _sources(context, outcome)
    indexed = outcome.indexed
    variants = [_variant(indexed.entries[name], part) for name, part in outcome.parts.items()] if indexed else []
    concerns = [*map(Concern, _input_warnings(outcome)), *(made.concerns if (made := published or indexed) else ())]
    warnings = [concern.text for concern in worst_first(concerns)]
    if not made and not outcome.has_failed:
        last = [*outcome.parts.values()][-1] if outcome.parts else outcome
        undone = (name for name in last.spec.sources if name not in last.merged)
        warnings.append(f"Nothing was published, because these sources are not prepared yet: {some_of(undone)}.")
    return BlendResult(
        status="failed" if outcome.has_failed else "complete",
        tokens=sum(source.tokens for source in sources),
        output_dir=redact(spec.blend.output_dir) + (f"/{SWEEP}" if spec.sweep else ""),
        sources=sources,
        warnings=warnings,
        version=published.manifest.version if published else None,
        changed=bool(published and published.changed)
        or bool(indexed and indexed.changed)
        or any(one.changed for one in variants),
        trainer_arguments={} if spec.stages else _arguments(outcome),
        error=str(outcome.error) if outcome.error else None,
        engine=outcome.blend.engine if outcome.blend else None,
        exports=export_results(published.manifest) if published else {},
        store=redact(spec.store),
        stages=stages,
        variants=variants,
        content_id=published.manifest.content_id if published else None,
        changes=published.changes if published else _sweep_changes(variants),
        unit=spec.blend.unit.value,
    )


def _half_published(context: Context) -> Published | None:
    """Give the version that became current before a write failed."""
    output = Folder(context.spec.blend.output_dir)
    if not (manifest := context.switches.made.get(output)):
        return None
    return Published(manifest, output / version_name(manifest.version), True, list(map(Concern, manifest.warnings)))


def _arguments(outcome: Outcome) -> dict[str, str]:
    if not (published := outcome.published):
        return {}
    return trainer_arguments(published.manifest, outcome.spec.blend, redact(published.folder.url))


def _stage(context: Context, stage: Outcome) -> StageResult:
    sources, published = _sources(context, stage), stage.published
    return StageResult(
        name=stage.spec.stage or "",
        tokens=sum(source.tokens for source in sources),
        version=published.manifest.version if published else None,
        trainer_arguments=with_phases(_arguments(stage), context.spec.blend),
        sources=sources,
        exports=export_results(published.manifest) if published else {},
        content_id=published.manifest.content_id if published else None,
    )


def _variant(entry: Entry, variant: Outcome) -> VariantResult:
    assert variant.published
    manifest = variant.published.manifest
    return VariantResult(
        name=entry.name,
        output_dir=redact(variant.spec.blend.output_dir),
        version=manifest.version,
        changed=variant.published.changed,
        weights={source.name: source.weight for source in manifest.sources},
        trainer_arguments=entry.trainer_arguments,
        content_id=manifest.content_id,
        changes=variant.published.changes,
        seed=entry.seed,
        is_baseline=entry.is_baseline,
    )


def _input_warnings(outcome: Outcome) -> Iterator[str]:
    if not (blend := outcome.blend):
        return
    yield from [*blend.warnings, *blend.rules.warnings]
    for name, listed in blend.sources.items():
        resolved = outcome.merged[name].tokenized.resolved if name in outcome.merged else listed
        if isinstance(resolved, ResolvedSource):
            yield from (f"{name}: {warning}" for warning in resolved.listing.warnings)


def _sweep_changes(variants: list[VariantResult]) -> list[str]:
    """Give the changes that hold for all variants, then the first few of the rest."""
    counts = Counter(line for variant in variants for line in variant.changes)
    common = [line for line, count in counts.items() if count == len(variants)]
    others = named_warnings(
        {variant.name: [line for line in variant.changes if line not in common] for variant in variants}
    )
    more = len(others[_MOST_OF_VARIANTS:])
    return common + others[:_MOST_OF_VARIANTS] + ([f"And {more:,} more of single variants."] if more else [])


def _sources(context: Context, outcome: Outcome) -> list[SourceResult]:
    records = {record.name: record for record in outcome.published.manifest.sources} if outcome.published else {}
    ended = [name for name in outcome.spec.sources if name in outcome.merged or name in outcome.failures]
    return [_source(context, outcome, name, records.get(name)) for name in ended]


def _source(context: Context, outcome: Outcome, name: str, record: SourceRecord | None) -> SourceResult:
    assert outcome.blend
    share, cap, chunks = outcome.blend.shares.get(name), outcome.blend.caps.get(name), context.chunk_counts[name]
    weight, key = float(share) if share else None, (outcome.spec.stage, name)
    computed_tokens = context.teacher_work.computed_tokens[key]
    scored = chunks.scored[outcome.spec.stage]
    if name in outcome.failures:
        return SourceResult(
            name=name,
            status="failed",
            weight=weight,
            cap=cap,
            chunks_tokenized=len(chunks.tokenized),
            chunks_reused=chunks.reused,
            documents_scored=scored,
            teacher_tokens_computed=computed_tokens,
            error=str(outcome.failures[name]),
        )
    merged, new_chunks, seen_chunks = outcome.merged[name], len(chunks.tokenized), len(chunks.seen)
    tokenized, folder = merged.tokenized.record, redact(context.store.root.path(merged.record.name))
    if outcome.spec.stage:
        new_chunks, seen_chunks = outcome.new_chunks[name], 0
    drawn, parts = outcome.blend.budget.drawn(name), record or merged.record
    size = outcome.blend.budget.unit.of(tokenized.counts.tokens, tokenized.counts.documents)
    is_masked = not outcome.published or carries_masks(
        main_outputs(outcome.spec.blend, outcome.published.manifest.exports)
    )
    return SourceResult(
        name=name,
        status="cached" if merged.is_all_cached and not (new_chunks or scored or computed_tokens) else "complete",
        weight=record.weight if record else weight,
        cap=record.cap if record else cap,
        drawn_tokens=record.drawn_tokens if record else 0,
        epochs=record.epochs if record else drawn / size if drawn else None,
        chunks_tokenized=new_chunks,
        chunks_reused=max(0, (seen_chunks or tokenized.chunk_count) - new_chunks),
        documents_scored=scored,
        teacher_tokens_computed=computed_tokens,
        teacher_tokens_reused=context.teacher_work.reused_tokens(key),
        trainable_tokens=sum(part.trainable_tokens if is_masked else part.tokens for part in parts.train),
        train=[f"{folder}/{part.name}" for part in parts.train],
        valid=[f"{folder}/{part.name}" for part in parts.valid],
        **msgspec.structs.asdict(record.counts if record else tokenized.published_counts),
    )


def _over_stages(context: Context, outcome: Outcome, stages: list[StageResult]) -> list[SourceResult]:
    """Add up each source's stages. Its other counts are those of the stage that read furthest."""
    totals = []
    for name in context.spec.sources:
        own = {stage.name: one for stage in stages for one in stage.sources if one.name == name}
        if failed := [(stage, one) for stage, one in own.items() if one.error]:
            totals.append(replace(failed[0][1], error=f"stage {failed[0][0]}: {failed[0][1].error}"))
        elif parts := list(own.values()):
            made = [outcome.parts[stage] for stage in own]
            drawn = sum(part.blend.budget.drawn(name) for part in made if part.blend)
            records = [part.merged[name].tokenized.record for part in made]
            furthest = max(parts, key=lambda one: one.records)
            documents = max(sum(record.new_documents for record in records), furthest.documents)
            tokens = max(sum(record.new_tokens for record in records), furthest.tokens)
            truncated = sum(record.published_counts.truncated - record.repeated_truncated for record in records)
            with_repeats = sum(one.tokens for one in parts) or 1
            new_chunks = len(context.chunk_counts[name].tokenized)
            total = replace(
                furthest,
                status="cached" if all(one.status == "cached" for one in parts) else "complete",
                weight=drawn / (context.spec.blend.target or 1),
                cap=sum(one.cap or 0 for one in parts),
                tokens=tokens,
                drawn_tokens=sum(one.drawn_tokens for one in parts),
                trainable_tokens=sum(one.trainable_tokens for one in parts) * tokens // with_repeats,
                documents=documents,
                truncated=max(truncated, furthest.truncated),
                not_sampled=furthest.not_sampled + furthest.documents - documents,
                epochs=next((one.epochs for one in reversed(parts) if one.epochs), None),
                chunks_tokenized=new_chunks,
                chunks_reused=max(0, furthest.chunks_reused + furthest.chunks_tokenized - new_chunks),
                documents_scored=context.chunk_counts[name].scored.total(),
                teacher_tokens_computed=sum(one.teacher_tokens_computed for one in parts),
                teacher_tokens_reused=sum(one.teacher_tokens_reused for one in parts),
                train=[prefix for one in parts for prefix in one.train],
            )
            totals.append(total)
    return totals
