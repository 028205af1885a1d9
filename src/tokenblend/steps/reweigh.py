"""The steps that revise a blend's budget: for its next stage, and for sources that proved too small."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

import msgspec

from tokenblend.errors import explaining
from tokenblend.export.merge import MergedSource
from tokenblend.export.row_cuts import kept_share, rules_under_budget
from tokenblend.export.shares import spent_so_far
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.selection.used import Recorded, Used
from tokenblend.spec.budget import Spent, make_budget
from tokenblend.spec.checked import Spec

_KEPT_MARGIN = Fraction(99, 100)
"""Further documents may be cut a little more than those so far, and that should not take another round."""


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


def needs_reweigh(spec: Spec, selected: SelectedBlend) -> bool:
    return spec.blend.over_max_epochs == "redistribute" or any(rules_under_budget(spec, selected).values())


@explaining()
def reweigh(context: Context, blend: ResolvedBlend, selected: SelectedBlend) -> ResolvedBlend:
    """Note the size of each source that ran out, and share out what `max_epochs` keeps it from giving.

    A source whose conversations are cut by an export's rows gets a higher cap, so that new ones make up for that.
    """
    supply, rules = blend.budget.supply, rules_under_budget(context.spec, selected)
    sizes, kept = dict(supply.sizes), dict(supply.kept)
    for name, source in selected.sources.items():
        record, drawn = source.record, blend.budget.drawn_tokens(name)
        share = kept_share(context, source, rules.get(name, []))
        if record.exhausted or record.new_tokens < drawn:
            size = int((supply.spent.get(name, Spent()).tokens + record.new_tokens) * share)
            sizes[name] = min(size, sizes.get(name, size))  # they only shrink, so the rounds come to an end
        elif record.counts.tokens * share < drawn:
            kept[name] = share * _KEPT_MARGIN
    budget = make_budget(context.spec, blend.budget.asked, replace(supply, sizes=sizes, kept=kept))
    entries = (entry for one in selected.sources.values() for entry in one.entries if budget.caps != blend.caps)
    return msgspec.structs.replace(blend, budget=budget, superseded=(*blend.superseded, *entries))
