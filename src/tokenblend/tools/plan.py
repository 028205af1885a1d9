"""What a run would do, found without doing it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

from tokenblend.errors import TokenblendError, explain, redact
from tokenblend.fs.folder import Folder
from tokenblend.results import BlendPlan, SourcePlan
from tokenblend.selection.order import WINDOW_CHUNKS
from tokenblend.sources.segments import CHUNK_BYTES
from tokenblend.spec.loading import BlendInput, load_spec
from tokenblend.spec.weights import drawn_tokens, shares
from tokenblend.steps.estimate import estimate
from tokenblend.steps.resolve import ResolvedSource
from tokenblend.steps.run import Run
from tokenblend.steps.state import SourceState
from tokenblend.store.manifest import Manifest, read_current


def plan(blend: BlendInput, /, **overrides: Any) -> BlendPlan:
    """Estimate what `prepare` would read and write. It needs no Prefect, and publishes nothing.

    `blend` and `overrides` are as for `prepare`. A source that cannot be read has its `error` set.
    """
    spec = load_spec(blend, overrides)
    try:
        with Run(spec) as run:
            run.resolve()
            return _plan(run)
    except Exception as error:
        raise explain(error) from None


def _plan(run: Run) -> BlendPlan:
    spec = run.spec
    with ThreadPoolExecutor(4) as pool:
        sizes = dict(zip(run.states, pool.map(lambda name: _available(run, name), run.states), strict=True))
    tokens = {name: max(size, 1) for name, size in sizes.items() if isinstance(size, int)}
    known = {name: state.share for name, state in run.states.items() if state.share}
    all_shares = known or (shares(spec.tree, tokens) if len(tokens) == len(sizes) else {})
    readable = {name: share for name, share in all_shares.items() if name in tokens}
    drawn = drawn_tokens(spec.blend.target_tokens, readable, tokens) if readable else {}
    current = read_current(Folder(spec.blend.output_dir))
    sources = [
        _source_plan(run, name, size, all_shares.get(name), drawn.get(name), current[1] if current else None)
        for name, size in sizes.items()
    ]
    return BlendPlan(
        tokens=sum(min(source.cap or source.available_tokens, source.available_tokens) for source in sources),
        bytes_to_read=sum(source.bytes_to_read for source in sources),
        output_dir=redact(spec.blend.output_dir),
        sources=sources,
        warnings=[warning for source in sources for warning in _warnings(run, source)],
    )


def _is_counted(state: SourceState) -> bool:
    return bool(state.tokenized and state.tokenized.exhausted)


def _available(run: Run, name: str) -> int | TokenblendError:
    state, entry = run.states[name], run.spec.sources[name].entry
    if state.tokenized and _is_counted(state):
        return state.tokenized.counts.tokens
    try:
        if state.error:
            raise state.error
        whole, rule = estimate(run.resolved(name)), entry.validation
    except Exception as error:
        return explain(error)
    held_out = 0.0
    if rule and not run.resolved(name).valid_listing:
        held_out = rule.tokens or whole.tokens * (rule.fraction or (rule.documents or 0) / max(whole.documents, 1))
    return max(0, min(whole.within(entry.max_samples), whole.tokens - int(held_out)))


def needed_fraction(resolved: ResolvedSource, cap_tokens: int | None) -> float:
    """About how much of the source's input a run consumes, in whole windows."""
    entry, rule = resolved.source.entry, resolved.source.entry.validation
    if not (cap_tokens or entry.max_samples) or (rule and rule.fraction):
        return 1.0
    whole = estimate(resolved)
    tokens = min(cap_tokens or whole.tokens, whole.within(entry.max_samples)) + ((rule and rule.tokens) or 0)
    size = max(resolved.listing.size_bytes, 1)
    window = WINDOW_CHUNKS * min(CHUNK_BYTES, size / len(resolved.listing.files)) / size
    return min(1.0, max(window, tokens / max(whole.tokens, 1) + window / 2))


def _source_plan(
    run: Run,
    name: str,
    size: int | TokenblendError,
    share: Fraction | None,
    drawn: int | None,
    published: Manifest | None,
) -> SourcePlan:
    state, weight = run.states[name], float(share) if share else None
    if isinstance(size, TokenblendError):
        return SourcePlan(name=name, weight=weight, cap=state.cap_tokens, error=str(size))
    resolved = run.resolved(name)
    to_read, reason = (0, None) if state.merged else _remaining_work(run, resolved, published)
    return SourcePlan(
        name=name,
        weight=weight,
        cap=state.cap_tokens,
        available_tokens=size,
        epochs=drawn / size if drawn and size else None,
        files=len(resolved.listing.files),
        input_bytes=sum(one.size_bytes for one in (resolved.listing, resolved.valid_listing) if one),
        bytes_to_read=to_read,
        cached=state.merged is not None,
        reason=reason,
    )


def _remaining_work(run: Run, resolved: ResolvedSource, published: Manifest | None) -> tuple[int, str]:
    """The input bytes that a run would read, and why."""
    name, memo, files = resolved.source.name, resolved.load_memo(), resolved.listing.files
    known = sum(map(memo.read_bytes, files))
    needed = round(resolved.listing.size_bytes * needed_fraction(resolved, run.states[name].cap_tokens))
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


def _warnings(run: Run, source: SourcePlan) -> list[str]:
    state, limit = run.states[source.name], run.spec.sources[source.name].entry.max_epochs
    warnings = [f"{source.name}: {warning}" for warning in state.resolved.listing.warnings] if state.resolved else []
    if not source.error and not _is_counted(state):
        warnings += _estimate_warnings(run.resolved(source.name), state.tokenized is not None)
    if source.epochs and source.epochs > min(limit or 1.05, 1.05):
        verdict = f", over `max_epochs` of {limit:g}: the run would fail" if limit and source.epochs > limit else ""
        warnings.append(f"{source.name} would be seen about {source.epochs:.2f} times{verdict}.")
    return warnings
