"""A blend with its tokenizer, rules and files pinned, and its weights turned into caps."""

from collections.abc import Callable

import msgspec

from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.errors import DataError, TokenblendError
from tokenblend.models.pinned import PinnedModel
from tokenblend.selection.choosing import Earlier, SourceRequest
from tokenblend.selection.estimate import Estimate, estimate, held_out_tokens
from tokenblend.selection.filters.used import Used
from tokenblend.selection.rules import Rules
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.budget import Budget, Shares, Spent, shares, sized_sources
from tokenblend.spec.checked import Spec
from tokenblend.spec.values import Unit
from tokenblend.store.manifest import TeacherRecord


class ResolvedBlend(msgspec.Struct, frozen=True):
    pinned: PinnedTokenizer
    engine: str
    rules: Rules
    sources: dict[str, ResolvedSource | TokenblendError]
    """A source that cannot be listed fails in its own tokenize step, so that the others go on."""
    benchmarks: list[ResolvedSource]
    budget: Budget
    warnings: list[str]
    share_past_scores: Callable[[SourceRequest], float]
    """It may score a sample, so it is called only where a size decides a cap."""
    teacher: PinnedModel | None = None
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

    @property
    def listed(self) -> dict[str, ResolvedSource]:
        return {name: source for name, source in self.sources.items() if isinstance(source, ResolvedSource)}

    def source(self, name: str) -> ResolvedSource:
        found = self.sources[name]
        if isinstance(found, TokenblendError):
            raise found
        return found

    def request(self, name: str, resolved: ResolvedSource | None = None) -> SourceRequest:
        resolved, earlier, supply = resolved or self.source(name), None, self.budget.supply
        if self.used:
            spent, pool = supply.spent.get(name, Spent()), supply.pools.get(name)
            max_samples = resolved.source.entry.max_samples
            new_tokens = None if pool is None else max(0, pool - spent.tokens)
            new_documents = None if max_samples is None else max(0, max_samples - spent.documents)
            earlier = Earlier(self.used, new_tokens, new_documents)
        return SourceRequest(resolved, self.rules, self.caps.get(name), earlier, self.budget.unit)

    def teacher_record(self, spec: Spec) -> TeacherRecord | None:
        model, options, seq_length = self.teacher, spec.blend.teacher, spec.blend.trainer.seq_length
        if not (model and options and seq_length):
            return None
        return TeacherRecord(model.name, model.commit, model.key, options.top_k, seq_length, model.probe)

    def with_budget(self, budget: Budget) -> "ResolvedBlend":
        return msgspec.structs.replace(self, budget=budget)

    def estimated(self, name: str, purpose: str) -> Estimate:
        try:
            return estimate(self.source(name)).scaled(self.share_past_scores(self.request(name)))
        except DataError as error:
            raise DataError(f"{purpose} the size of {name}: {error}") from None

    def training_size(self, name: str, unit: Unit, purpose: str) -> int:
        """Estimate what a source has left to train on."""
        resolved, whole = self.source(name), self.estimated(name, purpose)
        left = whole.tokens - held_out_tokens(resolved, whole) - self.rules.used_tokens(name)
        return whole.in_unit(max(0, min(left, whole.within(resolved.source.entry.max_samples))), unit)

    def asked_shares(self, spec: Spec) -> Shares:
        """Turn weights into shares. Those by size, without a budget, are left out: they wait for the real sizes."""
        sized = sized_sources(spec.tree)
        if sized and not spec.blend.target:
            return {}
        sizes = {}
        for source in sized:
            whole = self.estimated(source.name, "Weights by size need")
            sizes[source.name] = whole.in_unit(whole.within(source.entry.max_samples), spec.blend.unit)
        return shares(spec.tree, sizes)
