"""The resolve step: pin the tokenizer and each source's files, and turn weights into caps."""

import functools
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import msgspec

from tokenblend.documents.recipe import make_recipe
from tokenblend.documents.where import compile_filter
from tokenblend.errors import DataError, TokenblendError, explain, explaining
from tokenblend.spec.tree import Source
from tokenblend.spec.weights import cap_tokens, shares, sized_sources
from tokenblend.steps.benchmarks import index_benchmarks
from tokenblend.steps.context import Context
from tokenblend.steps.estimate import estimate
from tokenblend.steps.rules import Rules, resolve_rules
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.tokenizer.pinning import PinnedTokenizer, pin_tokenizer


class ResolvedBlend(msgspec.Struct, frozen=True):
    pinned: PinnedTokenizer
    engine: str
    rules: Rules
    sources: dict[str, ResolvedSource | TokenblendError]
    """A source that cannot be listed fails in its own tokenize step, so that the others go on."""
    shares: dict[str, Fraction]
    """Empty for weights by size without a budget: they wait for the real sizes."""
    caps: dict[str, int]
    """Empty without a budget."""

    def source(self, name: str) -> ResolvedSource:
        if isinstance(found := self.sources[name], TokenblendError):
            raise found
        return found


@explaining()
def resolve(context: Context, prefetched: ResolvedBlend | None = None) -> ResolvedBlend:
    """Resolve the blend, unless that was done while Prefect started: listing a large source can take minutes."""
    if prefetched:
        return prefetched
    spec, blend = context.spec, context.spec.blend
    pinned = pin_tokenizer(blend.tokenizer, context.store, blend.trust_remote_code, context.force)
    # Their mistakes are the blend file's, and stop the run before any work.
    recipes = [make_recipe(source, spec, pinned) for source in spec.sources.values()]
    for source in spec.sources.values():
        if source.entry.where:
            compile_filter(source.entry.where)
    rules = resolve_rules(spec, index_benchmarks(context, pinned))
    with ThreadPoolExecutor(8) as pool:
        listed = pool.map(functools.partial(_source_or_error, context, pinned), spec.sources)
        sources = dict(zip(spec.sources, listed, strict=True))
    sized, known_shares = sized_sources(spec.tree), {}
    if blend.target_tokens or not sized:
        known_shares = shares(
            spec.tree, {one.name: _estimated_tokens(context, one, sources[one.name]) for one in sized}
        )
    target = blend.target_tokens
    caps = {name: cap_tokens(target, share) for name, share in known_shares.items()} if target else {}
    return ResolvedBlend(pinned, recipes[0].engine, rules, sources, known_shares, caps)


def _source_or_error(context: Context, pinned: PinnedTokenizer, name: str) -> ResolvedSource | TokenblendError:
    context.raise_if_stopped()
    try:
        return resolve_source(context.spec.sources[name], context.spec, pinned, context.store)
    except Exception as error:
        return explain(error)


def _estimated_tokens(context: Context, source: Source, resolved: ResolvedSource | TokenblendError) -> int:
    context.raise_if_stopped()
    try:
        if isinstance(resolved, TokenblendError):
            raise resolved
        return estimate(resolved).within(source.entry.max_samples)
    except DataError as error:
        raise DataError(f"Weights by size need the size of {source.name}: {error}") from None
