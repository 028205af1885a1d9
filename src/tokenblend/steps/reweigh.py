"""The steps that revise a blend's budget: for its next stage, and for sources that proved too small."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from tokenblend.errors import explaining
from tokenblend.selection.used import Recorded, Used
from tokenblend.spec.budget import Spent, make_budget
from tokenblend.steps.context import Context
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.select import SelectedBlend
from tokenblend.steps.shares import spent_so_far


@explaining()
def begin_stage(context: Context, before: ResolvedBlend, merged: Mapping[str, MergedSource]) -> ResolvedBlend:
    """Resolve the stage of `context`. `before` and `merged` are the previous stage's, or the whole run's and empty."""
    supply, used = before.budget.supply, before.used
    if merged:
        spent = {name: spent_so_far(before, name, one.tokenized.record) for name, one in merged.items()}
        supply = replace(supply, spent={**supply.spent, **spent})
        group = [
            Recorded(context.store.root, one.tokenized.origins, "train") for one in merged.values() if one.record.train
        ]
        used = Used(context.store, [*(used.groups if used else ()), group])
    budget = make_budget(context.spec, {"": before.asked_shares(context.spec)}, supply)
    return msgspec.structs.replace(before, budget=budget, used=used, superseded=())


@explaining()
def reweigh(context: Context, blend: ResolvedBlend, selected: SelectedBlend) -> ResolvedBlend:
    """Note the size of each source that ran out, and share out what `max_epochs` keeps it from giving."""
    supply = blend.budget.supply
    sizes = dict(supply.sizes)
    for name, source in selected.sources.items():
        if source.record.exhausted or source.record.new_tokens < blend.budget.drawn_tokens(name):
            size = supply.spent.get(name, Spent()).tokens + source.record.new_tokens
            sizes[name] = min(size, sizes.get(name, size))  # they only shrink, so the rounds come to an end
    budget = make_budget(context.spec, blend.budget.asked, replace(supply, sizes=sizes))
    entries = (entry for one in selected.sources.values() for entry in one.entries if budget.caps != blend.caps)
    return msgspec.structs.replace(blend, budget=budget, superseded=(*blend.superseded, *entries))
