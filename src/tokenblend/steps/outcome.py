"""A run, summed up as its typed result."""

import msgspec

from tokenblend.errors import explain, redact
from tokenblend.formats.trainer_checks import trainer_arguments
from tokenblend.results import BlendResult, SourceResult
from tokenblend.steps.run import Run
from tokenblend.wording import some_of


def outcome(run: Run) -> BlendResult:
    states, published = run.states, run.published
    sources = [_source(run, name) for name, state in states.items() if state.merged or state.error]
    warnings = [
        f"{name}: {warning}"
        for name, state in states.items()
        if state.resolved
        for warning in state.resolved.listing.warnings
    ]
    failed = run.error or any(source.error for source in sources)
    if published:
        warnings += published.manifest.warnings + published.warnings
    elif not failed:
        undone = (name for name, state in states.items() if not state.merged)
        warnings.append(f"Nothing was published, because these sources are not prepared yet: {some_of(undone)}.")
    return BlendResult(
        status="failed" if failed else "complete",
        tokens=sum(source.tokens for source in sources),
        output_dir=redact(run.spec.blend.output_dir),
        sources=sources,
        warnings=warnings,
        version=published.manifest.version if published else None,
        changed=bool(published and published.changed),
        trainer_arguments=trainer_arguments(published.manifest, run.spec.blend, redact(published.folder.url))
        if published
        else {},
        error=str(explain(run.error)) if run.error else None,
    )


def _source(run: Run, name: str) -> SourceResult:
    state = run.states[name]
    weight, tokenized_now = float(state.share) if state.share else None, len(state.chunks.tokenized)
    if state.error or not state.merged or not state.tokenized:
        return SourceResult(
            name=name,
            status="failed",
            weight=weight,
            cap=state.cap_tokens,
            chunks_tokenized=tokenized_now,
            chunks_reused=len(state.chunks.seen) - tokenized_now,
            error=str(state.error),
        )
    counts, folder = state.tokenized.counts, redact(run.store.root.path(state.merged.name))
    record = run.published and next(record for record in run.published.manifest.sources if record.name == name)
    return SourceResult(
        name=name,
        status="cached" if state.cached else "complete",
        weight=record.weight if record else weight,
        cap=state.cap_tokens,
        epochs=record.epochs if record else state.cap_tokens and state.cap_tokens / counts.tokens,
        chunks_tokenized=tokenized_now,
        chunks_reused=(len(state.chunks.seen) or state.tokenized.chunk_count) - tokenized_now,
        train=[f"{folder}/{part.name}" for part in state.merged.train],
        valid=[f"{folder}/{part.name}" for part in state.merged.valid],
        **msgspec.structs.asdict(counts),
    )
