"""The resolve step: pin the tokenizer and each source's files, and turn weights into caps."""

import functools
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tokenblend.documents.recipe import make_recipe
from tokenblend.documents.where import compile_filter
from tokenblend.errors import DataError, TokenblendError, explain, explaining
from tokenblend.selection.used import Earlier, Used
from tokenblend.spec.budget import Budget, Shares, Spent, Supply, budget_of_run, make_budget, pool_tokens
from tokenblend.spec.checked import Spec
from tokenblend.spec.weights import shares, sized_sources
from tokenblend.steps.after import resolve_after
from tokenblend.steps.benchmarks import index_benchmarks, resolve_benchmarks
from tokenblend.steps.choosing import SourceRequest
from tokenblend.steps.context import Context
from tokenblend.steps.estimate import Estimate, estimate, held_out_tokens
from tokenblend.steps.gone_files import CurrentInputs, current_inputs
from tokenblend.steps.ignored_keys import refuse_ignored_keys
from tokenblend.steps.rules import Rules, resolve_rules
from tokenblend.steps.source import ResolvedSource, resolve_source
from tokenblend.tokenizer.pinning import PinnedTokenizer, pin_tokenizer

_LISTINGS_AT_ONCE = 24


class ResolvedBlend(msgspec.Struct, frozen=True):
    pinned: PinnedTokenizer
    engine: str
    rules: Rules
    sources: dict[str, ResolvedSource | TokenblendError]
    """A source that cannot be listed fails in its own tokenize step, so that the others go on."""
    benchmarks: list[ResolvedSource]
    budget: Budget
    warnings: list[str]
    used: Used | None = None
    """For a stage: the documents of those before it."""
    superseded: tuple[str, ...] = ()
    """The entries of the selections that showed a source to be too small for its weight."""

    @property
    def shares(self) -> Shares:
        return self.budget.shares

    @property
    def caps(self) -> dict[str, int]:
        return self.budget.caps

    def source(self, name: str) -> ResolvedSource:
        if isinstance(found := self.sources[name], TokenblendError):
            raise found
        return found

    def request(self, name: str, resolved: ResolvedSource | None = None) -> SourceRequest:
        resolved, earlier, supply = resolved or self.source(name), None, self.budget.supply
        if self.used:
            spent, pool, most = (
                supply.spent.get(name, Spent()),
                supply.pools.get(name),
                resolved.source.entry.max_samples,
            )
            earlier = Earlier(self.used, pool and max(0, pool - spent.tokens), most and max(0, most - spent.documents))
        return SourceRequest(resolved, self.rules, self.caps.get(name), earlier)

    def with_budget(self, budget: Budget) -> "ResolvedBlend":
        return msgspec.structs.replace(self, budget=budget)

    def estimated(self, name: str, purpose: str) -> Estimate:
        try:
            return estimate(self.source(name))
        except DataError as error:
            raise DataError(f"{purpose} the size of {name}: {error}") from None

    def training_tokens(self, name: str, purpose: str) -> int:
        """Estimate what a source has left to train on."""
        resolved, whole = self.source(name), self.estimated(name, purpose)
        left = whole.tokens - held_out_tokens(resolved, whole) - self.rules.used_tokens(name)
        return max(0, min(left, whole.within(resolved.source.entry.max_samples)))

    def asked_shares(self, spec: Spec) -> Shares:
        """Turn weights into shares. Those by size, without a budget, are left out: they wait for the real sizes."""
        if (sized := sized_sources(spec.tree)) and not spec.blend.target_tokens:
            return {}
        sizes = {
            one.name: self.estimated(one.name, "Weights by size need").within(one.entry.max_samples) for one in sized
        }
        return shares(spec.tree, sizes)


@explaining()
def resolve(context: Context, prefetched: ResolvedBlend | None = None) -> ResolvedBlend:
    """Resolve the blend, unless that was done while Prefect started: listing a large source can take minutes."""
    if prefetched:
        return prefetched
    spec, blend, locked = context.spec, context.spec.blend, context.locked
    if locked:
        pinned = locked.pin_tokenizer(context.store, blend.trust_remote_code)
    else:
        pinned = pin_tokenizer(blend.tokenizer, context.store, blend.trust_remote_code, context.force)
    # Their mistakes are the blend file's, and stop the run before any work.
    recipes = [make_recipe(locked.with_template(one) if locked else one, spec, pinned) for one in spec.sources.values()]
    for source in spec.sources.values():
        if source.entry.where:
            compile_filter(source.entry.where)
    benchmarks, after = resolve_benchmarks(context, pinned), resolve_after(spec, context.store)
    current = None if locked else current_inputs(spec)
    if current:
        current.check_benchmarks(benchmarks)
    rules = resolve_rules(
        spec, index_benchmarks(context, benchmarks), after, locked.packed_excluded if locked else None
    )
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
        listed = pool.map(functools.partial(_source_or_error, context, pinned, current), spec.sources)
        sources = dict(zip(spec.sources, listed, strict=True))
    if locked and (
        lost := [f"{name}: {one}" for name in context.wanted if isinstance(one := sources[name], DataError)]
    ):
        raise DataError("\n".join(lost))  # the version cannot come out, so the other sources' hours would be in vain
    if not locked:
        refuse_ignored_keys(spec, {name: one for name, one in sources.items() if isinstance(one, ResolvedSource)}, {})
    found = ResolvedBlend(pinned, recipes[0].engine, rules, sources, benchmarks, Budget(), context.placement_warnings)
    context.raise_if_stopped()
    supply = _estimated_supply(spec, found)
    if spec.stages:
        stages = [(stage, found.asked_shares(stage)) for stage in spec.stages.values()]
        return found.with_budget(budget_of_run(spec, stages, supply))
    return found.with_budget(make_budget(spec, {"": found.asked_shares(spec)}, supply))


def _estimated_supply(spec: Spec, blend: ResolvedBlend) -> Supply:
    """Estimate the sizes that tokenizing up to a cap will not reveal."""
    pools, sizes = {}, {}
    for name, source in spec.sources.items():
        if isinstance(blend.sources[name], TokenblendError):
            continue
        if spec.blend.simulate_tokens:
            pools[name] = sizes[name] = pool_tokens(spec, blend.training_tokens(name, "`simulate_tokens` needs"))
        elif spec.blend.target_tokens and source.entry.max_epochs < 1:
            sizes[name] = pool_tokens(spec, blend.training_tokens(name, "A `max_epochs` below 1 needs"))
    return Supply(sizes, pools)


def _source_or_error(
    context: Context, pinned: PinnedTokenizer, current: CurrentInputs | None, name: str
) -> ResolvedSource | TokenblendError:
    context.raise_if_stopped()
    try:
        resolved = resolve_source(context.spec.sources[name], context.spec, pinned, context.store, context.locked)
        if current:
            current.check(resolved)
        return resolved
    except Exception as error:
        return explain(error)
