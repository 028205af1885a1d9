"""The steps that revise a blend's budget: for its next stage, and for sources that proved too small."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import msgspec

from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import kept_share, rules_under_budget
from tokenblend.export.shares import spent_so_far
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.filters.used import Recorded, Used
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.budget import Spent, make_budget
from tokenblend.steps.step import Step

_KEPT_MARGIN = Fraction(99, 100)
"""Further documents may be cut a little more than those so far, and that should not take another reweighing."""


@dataclass(frozen=True)
class BeginStage(Step[ResolvedBlend]):
    """Resolves the stage of its context."""

    task = "stage"
    before: ResolvedBlend
    merged: Mapping[str, MergedSource]
    """These two are the previous stage's. The first stage gets the whole run's blend, and no sources."""

    def make(self) -> ResolvedBlend:
        context, before = self.context, self.before
        supply, used = before.budget.supply, before.used
        if self.merged:
            spent = {name: spent_so_far(before, name, source.tokenized.record) for name, source in self.merged.items()}
            supply = replace(supply, spent={**supply.spent, **spent})
            trained_on = [source.tokenized.origins for source in self.merged.values() if source.record.train]
            group = [Recorded(context.store.root, origins, "train") for origins in trained_on]
            used = Used(context.store, [*(used.groups if used else ()), group])
        budget = make_budget(context.spec, {"": before.asked_shares(context.spec)}, supply)
        return msgspec.structs.replace(before, budget=budget, used=used, superseded=())


@dataclass(frozen=True)
class Reweigh(Step[ResolvedBlend]):
    """Notes the size of each source that ran out, and shares out what `max_epochs` keeps it from giving.

    A source whose conversations are cut by an export's rows gets a higher cap, so that new ones make up for that.
    """

    task = "reweigh"
    blend: ResolvedBlend
    selected: SelectedBlend

    @property
    def is_needed(self) -> bool:
        spec = self.context.spec
        return spec.blend.over_max_epochs == "redistribute" or any(rules_under_budget(spec, self.selected).values())

    def make(self) -> ResolvedBlend:
        context, blend, selected = self.context, self.blend, self.selected
        supply, rules = blend.budget.supply, rules_under_budget(context.spec, selected)
        sizes, kept, unit = dict(supply.sizes), dict(supply.kept), blend.budget.unit
        for name, source in selected.sources.items():
            record, drawn = source.record, blend.budget.drawn(name)
            share = kept_share(source, rules.get(name, []))
            spent, new = supply.spent.get(name, Spent()), unit.of(record.new_tokens, record.new_documents)
            if record.exhausted or new < drawn:
                size = int((unit.of(spent.tokens, spent.documents) + new) * share)
                sizes[name] = min(size, sizes.get(name, size))  # they only shrink, so reweighing comes to an end
            elif unit.of(record.counts.tokens, record.counts.documents) * share < drawn:
                kept[name] = share * _KEPT_MARGIN
        budget = make_budget(context.spec, blend.budget.asked, replace(supply, sizes=sizes, kept=kept))
        entries = (
            entry for source in selected.sources.values() for entry in source.entries if budget.caps != blend.caps
        )
        return msgspec.structs.replace(blend, budget=budget, superseded=(*blend.superseded, *entries))
