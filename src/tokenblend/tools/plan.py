"""What a run would do, found without doing it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tokenblend.errors import TokenblendError, explain, explaining, redact
from tokenblend.fs.folder import Folder
from tokenblend.results import BlendPlan, SourcePlan
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.selection.positions import read_fraction, round_width
from tokenblend.sources.segments import CHUNK_BYTES
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.spec.weights import drawn_tokens, shares
from tokenblend.steps.choosing import SourceRequest
from tokenblend.steps.context import Context, make_context
from tokenblend.steps.estimate import estimate
from tokenblend.steps.merge import find_merged
from tokenblend.steps.resolve import ResolvedBlend, resolve
from tokenblend.steps.select import find_selected
from tokenblend.steps.source import ResolvedSource
from tokenblend.steps.tokenize import TokenizedSource, find_tokenized
from tokenblend.steps.warnings import slow_engine
from tokenblend.store.manifest import Manifest, read_current


def plan(blend: BlendInput, /, **overrides: Any) -> BlendPlan:
    """Estimate what `prepare` would read and write. It needs no Prefect, and publishes nothing.

    `blend` and `overrides` are as for `prepare`. A source that cannot be read has its `error` set.
    """
    context = make_context(load_spec(blend, overrides))
    with explaining(), context.opened():
        return _plan(context, resolve(context))


@dataclass(frozen=True)
class _Survey:
    """What the store and an estimate say of one source."""

    request: SourceRequest
    tokenized: TokenizedSource | None
    available_tokens: int
    is_counted: bool


def _plan(context: Context, blend: ResolvedBlend) -> BlendPlan:
    spec = context.spec
    with ThreadPoolExecutor(4) as pool:
        surveys = dict(zip(spec.sources, pool.map(lambda name: _survey(blend, name), spec.sources), strict=True))
    tokenized = {name: one.tokenized for name, one in surveys.items() if isinstance(one, _Survey) and one.tokenized}
    if selected := find_selected(context, tokenized):
        tokenized = selected.sources
    cached = {name for name, one in tokenized.items() if find_merged(one)}
    tokens = {name: max(one.available_tokens, 1) for name, one in surveys.items() if isinstance(one, _Survey)}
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
            warnings += _warnings(survey, sources[-1].epochs)
    return BlendPlan(
        tokens=sum(min(source.cap or source.available_tokens, source.available_tokens) for source in sources),
        bytes_to_read=sum(source.bytes_to_read for source in sources),
        output_dir=redact(spec.blend.output_dir),
        sources=sources,
        warnings=[*warnings, *blend.rules.warnings, *slow_engine(spec, blend)],
        engine=blend.engine,
    )


def _survey(blend: ResolvedBlend, name: str) -> _Survey | TokenblendError:
    try:
        request = SourceRequest(blend.source(name), blend.rules, blend.caps.get(name))
        tokenized = find_tokenized(request)
        if tokenized and tokenized.record.exhausted:
            return _Survey(request, tokenized, tokenized.record.counts.tokens, is_counted=True)
        return _Survey(request, tokenized, _estimated_training_tokens(request.resolved), is_counted=False)
    except Exception as error:
        return explain(error)


def _estimated_training_tokens(resolved: ResolvedSource) -> int:
    entry, whole, held_out = resolved.source.entry, estimate(resolved), 0.0
    if (rule := entry.validation) and not resolved.valid_listing:
        held_out = rule.tokens or whole.tokens * (rule.fraction or (rule.documents or 0) / max(whole.documents, 1))
    return max(0, min(whole.within(entry.max_samples), whole.tokens - int(held_out)))


def needed_fraction(request: SourceRequest) -> float:
    """Estimate how much of the source's sample order a run needs. Under `quick`, that is in whole windows."""
    resolved, entry, rule = request.resolved, request.resolved.source.entry, request.resolved.source.entry.validation
    if not (request.cap_tokens or entry.max_samples) or (rule and rule.fraction):
        return 1.0
    whole = estimate(resolved)
    tokens = min(request.cap_tokens or whole.tokens, whole.within(entry.max_samples)) + ((rule and rule.tokens) or 0)
    fraction = tokens / max(whole.tokens, 1)
    if request.rules.sampling == "quick":
        size = max(resolved.listing.size_bytes, 1)
        window = WINDOW_CHUNKS * min(CHUNK_BYTES, size / len(resolved.listing.files)) / size
        fraction = max(window, fraction + window / 2)
    return min(1.0, fraction)


def _read_fraction(request: SourceRequest) -> float:
    fraction = needed_fraction(request)
    return fraction if request.rules.sampling == "quick" else read_fraction(request.resolved.listing.files, fraction)


def _source_plan(
    survey: _Survey, cached: bool, weight: float | None, drawn: int | None, published: Manifest | None
) -> SourcePlan:
    resolved, available = survey.request.resolved, survey.available_tokens
    to_read, reason = (0, None) if cached else _remaining_work(survey.request, published)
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
    )


def _remaining_work(request: SourceRequest, published: Manifest | None) -> tuple[int, str]:
    """Count the input bytes that a run would read, and say why."""
    resolved = request.resolved
    name, memo, files = resolved.source.name, resolved.load_memo(), resolved.listing.files
    known = sum(map(memo.read_bytes, files))
    needed = round(resolved.listing.size_bytes * _read_fraction(request))
    # A spread sample is read in whole rounds, whose bytes are known only roughly.
    is_sample = request.rules.sampling == "spread" and needed < resolved.listing.size_bytes
    if is_sample and known and needed - known < resolved.listing.size_bytes * round_width(files) / 2:
        needed = known
    valid_files = resolved.valid_listing.files if resolved.valid_listing else []
    to_read = max(0, needed - known) + sum(file.size_bytes - memo.read_bytes(file) for file in valid_files)
    before = published and next((source for source in published.sources if source.name == name), None)
    if outdated := sum(map(memo.has_outdated, files)):
        return to_read, f"{outdated:,} of {len(files):,} files changed or were touched; unchanged chunks are reused"
    if known and not to_read:
        return 0, "its chunks are cached; selecting and merging are left"
    if known:
        grown = before and before.input.files < len(files)
        return to_read, "there are new files" if grown else "the cap or the seed reaches chunks not read before"
    if published and before and published.tokenizer.key != resolved.recipe.tokenizer_key:
        return to_read, "the tokenizer changed"
    if before and before.options_key != resolved.reading_key:
        return to_read, "an option or the chat template changed"
    return to_read, "these files have not been read into this store"


def _estimate_warnings(resolved: ResolvedSource, is_selected: bool) -> Iterator[str]:
    name, rule, whole = resolved.source.name, resolved.source.entry.validation, estimate(resolved)
    if whole.from_heads:
        yield (
            f"{name} is estimated from the heads of a few files that can only be read from their start. "
            "If their rest is of another kind, the estimate is off."
        )
    if is_selected or not rule or resolved.valid_listing:
        return
    if 2 * (rule.tokens or 0) > whole.tokens or 2 * (rule.documents or 0) > whole.documents:
        yield f"{name}: `validation` looks like over half of the source: the run would fail."


def _warnings(survey: _Survey, epochs: float | None) -> Iterator[str]:
    resolved = survey.request.resolved
    name, limit = resolved.source.name, resolved.source.entry.max_epochs
    yield from (f"{name}: {warning}" for warning in resolved.listing.warnings)
    if not survey.is_counted:
        yield from _estimate_warnings(resolved, survey.tokenized is not None)
    if epochs and epochs > min(limit or 1.05, 1.05):
        verdict = f", over `max_epochs` of {limit:g}: the run would fail" if limit and epochs > limit else ""
        yield f"{name} would be seen about {epochs:.2f} times{verdict}."
