"""What a run would do, found without doing it."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tokenblend.errors import TokenblendError, explain, explaining, redact
from tokenblend.formats.exports import export_format
from tokenblend.fs.folder import Folder
from tokenblend.results import BlendPlan, SourcePlan
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.spec.weights import drawn_tokens, shares
from tokenblend.steps.choosing import SourceRequest
from tokenblend.steps.context import Context, make_context
from tokenblend.steps.export import describe_export, refuse_unasked_growth
from tokenblend.steps.merge import find_merged
from tokenblend.steps.resolve import ResolvedBlend, resolve
from tokenblend.steps.select import find_selected
from tokenblend.steps.tokenize import TokenizedSource, find_tokenized
from tokenblend.steps.warnings import slow_engine
from tokenblend.store.manifest import Manifest, read_current
from tokenblend.tools.forecast import Forecast, forecast
from tokenblend.tools.remaining import remaining_work


def plan(blend: BlendInput, /, **overrides: Any) -> BlendPlan:
    """Estimate what `prepare` would read and write. It needs no Prefect, and publishes nothing.

    `blend` and `overrides` are as for `prepare`. Where a run would fail, the source or the plan has its `error` set.
    """
    context = make_context(load_spec(blend, overrides))
    with explaining(), context.opened():
        return _plan(context, resolve(context))


@dataclass(frozen=True)
class _Survey:
    """What the store and an estimate say of one source."""

    request: SourceRequest
    tokenized: TokenizedSource | None
    forecast: Forecast


def _plan(context: Context, blend: ResolvedBlend) -> BlendPlan:
    spec = context.spec
    with ThreadPoolExecutor(4) as pool:
        surveys = dict(
            zip(spec.sources, pool.map(lambda name: _survey(context, blend, name), spec.sources), strict=True)
        )
    tokenized = {name: one.tokenized for name, one in surveys.items() if isinstance(one, _Survey) and one.tokenized}
    if selected := find_selected(context, tokenized):
        tokenized = selected.sources
    cached = {name for name, one in tokenized.items() if find_merged(one)}
    tokens = {name: max(one.forecast.tokens, 1) for name, one in surveys.items() if isinstance(one, _Survey)}
    all_shares = blend.shares or (shares(spec.tree, tokens) if len(tokens) == len(surveys) else {})
    readable = {name: share for name, share in all_shares.items() if name in tokens}
    drawn = drawn_tokens(spec.blend.target_tokens, readable, tokens) if readable else {}
    current = read_current(Folder(spec.blend.output_dir))
    sources: list[SourcePlan] = []
    warnings: list[str] = []
    for name, survey in surveys.items():
        weight = float(all_shares[name]) if name in all_shares else None
        if isinstance(survey, TokenblendError):
            sources.append(SourcePlan(name=name, weight=weight, cap=blend.caps.get(name), error=str(survey)))
        else:
            sources.append(
                _source_plan(survey, name in cached, weight, drawn.get(name), current[1] if current else None)
            )
            warnings += _warnings(survey, sources[-1])
    return BlendPlan(
        tokens=sum(min(source.cap or source.available_tokens, source.available_tokens) for source in sources),
        bytes_to_read=sum(source.bytes_to_read for source in sources),
        output_dir=redact(spec.blend.output_dir),
        sources=sources,
        warnings=[*warnings, *blend.rules.warnings, *slow_engine(spec, blend)],
        engine=blend.engine,
        error=_export_error(context, blend, sum(tokens.values()), sum(drawn.values())),
    )


def _survey(context: Context, blend: ResolvedBlend, name: str) -> _Survey | TokenblendError:
    try:
        request = SourceRequest(blend.source(name), blend.rules, blend.caps.get(name))
        tokenized = find_tokenized(request)
        return _Survey(request, tokenized, forecast(context, request, tokenized.record if tokenized else None))
    except Exception as error:
        return explain(error)


def _source_plan(
    survey: _Survey, cached: bool, weight: float | None, drawn: int | None, published: Manifest | None
) -> SourcePlan:
    resolved, available = survey.request.resolved, survey.forecast.tokens
    record = survey.tokenized.record if survey.tokenized else None
    to_read, reason = (0, None) if cached else remaining_work(survey.request, record, published)
    return SourcePlan(
        name=resolved.source.name,
        weight=weight,
        cap=survey.request.cap_tokens,
        available_tokens=available,
        epochs=drawn / available if drawn and available else None,
        files=len(resolved.listing.files),
        input_bytes=sum(one.size_bytes for one in (resolved.listing, resolved.valid_listing) if one),
        bytes_to_read=to_read,
        cached=cached,
        reason=reason,
        error=_epochs_error(survey, drawn),
    )


def _epochs_error(survey: _Survey, drawn: int | None) -> str | None:
    limit, found = survey.request.resolved.source.entry.max_epochs, survey.forecast
    if not (limit and drawn and found.tokens) or drawn / found.tokens <= limit * (1 + found.margin):
        return None
    return (
        f"It has {'about ' * bool(found.margin)}{found.tokens:,} tokens and its weight asks for {drawn:,}: "
        f"{drawn / found.tokens:.3g} epochs, over `max_epochs` of {limit:g}. Lower its weight or `target_tokens`, "
        "or add data."
    )


def _export_error(context: Context, blend: ResolvedBlend, tokens: int, drawn: int) -> str | None:
    """Say why an export would be refused, as far as its options and the sources' sizes tell."""
    try:
        for format in context.spec.blend.outputs.exports:
            refuse_unasked_growth(context.spec, tokens, drawn, format)
            job = describe_export(context.store, context.spec, blend.pinned, [], set(), format)
            export_format(format).longest_document(job.options)
            with tempfile.TemporaryDirectory() as scratch:
                export_format(format).write(job.output_to(Folder(scratch)), job.options, "train", [])
    except TokenblendError as error:
        return str(error)
    return None


def _warnings(survey: _Survey, source: SourcePlan) -> Iterator[str]:
    resolved, epochs = survey.request.resolved, source.epochs
    name, limit = resolved.source.name, resolved.source.entry.max_epochs
    yield from (f"{name}: {warning}" for warning in resolved.listing.warnings)
    yield from survey.forecast.warnings
    if epochs and not source.error and epochs > min(limit or 1.05, 1.05):
        verdict = f", over `max_epochs` of {limit:g}: the run may fail" if limit and epochs > limit else ""
        yield f"{name} would be seen about {epochs:.2f} times{verdict}."
