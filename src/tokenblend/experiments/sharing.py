"""Which tokens the variants of a sweep can share.

Each source is first chosen at the most that any variant draws. A variant may use that choice unless sources competed
for documents in it: what one loses to another depends on both their weights.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec

from tokenblend.export.merge import MergedSource
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.budget import Supply, make_budget
from tokenblend.spec.checked import Spec
from tokenblend.steps.select import reading_the_same_files


def competing_sources(spec: Spec, selected: SelectedBlend) -> list[str]:
    """List the sources that each variant must choose for itself."""
    sources = selected.sources
    losers = {name for name, source in sources.items() if source.alone} | selected.failures.keys()
    if spec.blend.dedup:  # any source before a loser may have taken its documents
        names = [name for name in spec.sources if name in losers or (name in sources and sources[name].request.cap)]
        last = max((number for number, name in enumerate(names) if name in losers), default=0)
        return names[: last + 1] if last else []
    names = reading_the_same_files(sources)
    # Sources that have run out do not choose again, as they would at a variant's lower caps.
    overlap = any(
        pair.source != pair.same_as and {pair.source, pair.same_as} <= {*names} for pair in selected.duplicates
    )
    return names if overlap or losers.intersection(names) else []


def blend_of_variant(
    spec: Spec, sweep: ResolvedBlend, selected: SelectedBlend, competing: Collection[str], supply: Supply
) -> ResolvedBlend:
    """Give a variant the caps that it would have alone, and the sweep's for the sources that did not compete."""
    asked = sweep.budget.asked[spec.name]
    shared = {name: sweep.caps[name] for name, share in asked.items() if share and name not in competing}
    budget = make_budget(spec, {"": asked}, replace(supply, shared=shared))
    tried = (entry for source in selected.sources.values() for entry in source.entries)
    return msgspec.structs.replace(sweep, budget=budget, superseded=(*sweep.superseded, *tried))


def with_shared_caps(spec: Spec, blend: ResolvedBlend, shared: Collection[str]) -> Spec:
    """State the shared caps, so that the variant's config.yaml makes it again."""
    caps = {name: blend.caps[name] for name in shared if blend.caps[name]}
    return spec.with_keys(spec.name, caps=spec.blend.caps | caps) if caps else spec


def largest_of_each(
    sweep: ResolvedBlend, variants: Mapping[str, tuple[ResolvedBlend, Mapping[str, MergedSource]]]
) -> tuple[ResolvedBlend, dict[str, MergedSource]]:
    """Sum up variants that chose for themselves, by the largest sample of each source."""
    samples = [item for _, merged in variants.values() for item in merged.items()]
    largest = dict(sorted(samples, key=lambda item: item[1].tokenized.record.counts.tokens))
    caps = {name: source.tokenized.request.cap or 0 for name, source in largest.items()}
    allowed = {name: blend.shares for name, (blend, _) in variants.items()}
    return sweep.with_budget(replace(sweep.budget, allowed=allowed, caps=caps)), largest
