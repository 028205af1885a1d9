"""From weights to the shares and caps of a run, in exact arithmetic. Sizes are in the budget's unit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from tokenblend.errors import DataError
from tokenblend.spec.checked import Spec
from tokenblend.spec.tree import Group, Source
from tokenblend.spec.values import Unit
from tokenblend.wording import some_of

Shares = dict[str, Fraction]
_ESTIMATE_MARGIN = 1.1
"""An estimate of a source's size has a standard error of up to 3%."""


def sized_sources(group: Group) -> list[Source]:
    """The sources whose size decides a weight."""
    if len(group.members) > 1 and group.members[0].weight is None:
        return list(group.leaves())
    return [source for member in group.members if isinstance(member, Group) for source in sized_sources(member)]


def shares(group: Group, sizes: Mapping[str, int]) -> dict[str, Fraction]:
    """Each source's part of the blend. `sizes` must cover `sized_sources`."""
    weights = _member_weights(group, sizes)
    total = sum(weights)
    result: dict[str, Fraction] = {}
    for member, weight in zip(group.members, weights, strict=True):
        inner = shares(member, sizes) if isinstance(member, Group) else {member.name: Fraction(1)}
        result |= {name: share * weight / total for name, share in inner.items()}
    return result


def _member_weights(group: Group, source_sizes: Mapping[str, int]) -> list[Fraction]:
    if len(group.members) == 1 or group.members[0].weight is not None:
        return [Fraction(member.weight or 1) for member in group.members]
    leaves = map(_leaves, group.members)
    sizes = [max(1, sum(source_sizes[source.name] for source in sources)) for sources in leaves]
    if group.temperature is None or group.temperature == 1:
        return [Fraction(size) for size in sizes]
    # Rounded, so that the last bit of one machine's `pow` cannot move a cap.
    return [Fraction(f"{max((size / max(sizes)) ** (1 / group.temperature), 1e-18):.9g}") for size in sizes]


def cap_of(target: int, share: Fraction) -> int:
    return math.ceil(target * share)


def in_whole_documents(shares: Shares, target: int) -> Shares:
    """Round shares to whole documents that add up to the target. The largest remainders are rounded up."""
    counts = {name: math.floor(share * target) for name, share in shares.items()}
    by_remainder = sorted(shares, key=lambda name: counts[name] - shares[name] * target)
    rounded_up = set(by_remainder[: target - sum(counts.values())])
    return {name: Fraction(count + (name in rounded_up), target) for name, count in counts.items()}


def drawn_in_a_pass(target: int | None, shares: Mapping[str, Fraction], sizes: Mapping[str, int]) -> dict[str, int]:
    """What one pass over the blend draws from each source.

    Without a budget, a pass lasts until every source has been seen whole.
    """
    total = target or max(sizes[name] / share for name, share in shares.items() if share)
    return {name: math.ceil(total * share) for name, share in shares.items()}


def within_limits(
    group: Group, shares: Mapping[str, Fraction], limits: Mapping[str, Fraction]
) -> dict[str, Fraction] | None:
    """Clamp shares to their limits, and share out the rest in proportion: within a group, until all of it is full.

    A source that has no limit can take any share, and one at share 0 takes none. None means that all are too small.
    """

    def total(values: Mapping[str, Fraction], node: Group | Source) -> Fraction:
        return sum((values[source.name] for source in _leaves(node)), Fraction(0))

    asked = {source.name: shares.get(source.name, Fraction(0)) for source in group.leaves()}
    room = {name: limits.get(name, Fraction(1)) if share else share for name, share in asked.items()}

    def fill(node: Group | Source, share: Fraction) -> dict[str, Fraction]:
        if isinstance(node, Source):
            return {node.name: share}
        members = [(total(asked, one), total(room, one), one) for one in node.members if total(asked, one)]
        filled: dict[str, Fraction] = {}
        weight_left = total(asked, node)
        for weight, limit, member in sorted(members, key=lambda member: member[1] / member[0]):  # the fullest first
            filled |= fill(member, given := min(limit, share * weight / weight_left))
            share, weight_left = share - given, weight_left - weight
        return filled

    return dict(shares) | fill(group, Fraction(1)) if total(room, group) >= 1 else None


def as_weights(group: Group, shares: Mapping[str, float]) -> dict[str, float]:
    """Give the blend file's `weights` that make these shares: one for each source, and for each group their sum."""
    return {
        name: float(f"{sum(shares.get(source, 0) for source in sources):.12g}")
        for name, sources in group.sources_by_name().items()
    }


def _leaves(node: Group | Source) -> list[Source]:
    return list(node.leaves()) if isinstance(node, Group) else [node]


class Spent(NamedTuple):
    """What the stages so far have had of a source."""

    drawn: int = 0
    tokens: int = 0
    documents: int = 0
    """These two count each document once."""


@dataclass(frozen=True)
class Supply:
    """What is known of how much the sources can give, each by name."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    """All that a source has for this run. One that is not listed has enough, as far as is known."""
    pools: Mapping[str, int] = field(default_factory=dict)
    """Under `simulate_tokens`: the part of a source that stands for all of it."""
    spent: Mapping[str, Spent] = field(default_factory=dict)
    kept: Mapping[str, Fraction] = field(default_factory=dict)
    """The share of a source that the exports' rows can be counted on to keep, if it is not all."""
    shared: Mapping[str, int] = field(default_factory=dict)
    """For a variant of a sweep: the least to prepare of a source, so that the variants have the same files."""


@dataclass(frozen=True)
class Budget:
    target: int | None = None
    unit: Unit = Unit.TOKENS
    asked: dict[str, Shares] = field(default_factory=dict)
    allowed: dict[str, Shares] = field(default_factory=dict)
    """Both by variant of a sweep. Any other blend has one mix, named ""."""
    caps: dict[str, int] = field(default_factory=dict)
    """How much to prepare. A source that is not listed is taken whole."""
    supply: Supply = field(default_factory=Supply)

    @property
    def shares(self) -> Shares:
        return self.allowed.get("", {})

    def of_variant(self, name: str) -> "Budget":
        return replace(self, asked={"": self.asked[name]}, allowed={"": self.allowed[name]})

    def drawn(self, source: str) -> int:
        """Give the most that any mix draws from a source. It is 0 without a budget."""
        share = max(mix.get(source, Fraction(0)) for mix in self.allowed.values())
        return cap_of(self.target or 0, share)


def make_budget(spec: Spec, asked: dict[str, Shares], supply: Supply) -> Budget:
    variants = spec.sweep.listed if spec.sweep else {}  # each has its own `over_max_epochs`
    allowed = {
        name: _rounded(spec, _allowed_shares(variants.get(name, spec), mix, supply)) for name, mix in asked.items()
    }
    budget = Budget(spec.blend.target, spec.blend.unit, asked, allowed, {}, supply)
    if spec.blend.target:
        caps = {name: math.ceil(budget.drawn(name) / supply.kept.get(name, Fraction(1))) for name in spec.sources}
        caps |= {name: max(cap, caps[name]) for name, cap in supply.shared.items()}
    else:
        caps = dict.fromkeys(spec.sources.keys() - {source.name for source in spec.tree.leaves()}, 0)
    return replace(budget, caps=_within_pools(caps | spec.blend.caps, supply))


def budget_of_run(spec: Spec, stages: list[tuple[Spec, Shares]], supply: Supply) -> Budget:
    """Add up what the stages ask for. It says how far a whole run reads each source."""
    by_stage = [drawn_in_a_pass(stage.blend.target, _rounded(stage, asked), {}) for stage, asked in stages]
    drawn = {name: sum(own.get(name, 0) for own in by_stage) for name in spec.sources}
    mix = {"": {name: Fraction(size, sum(drawn.values())) for name, size in drawn.items()}}
    return Budget(spec.blend.target, spec.blend.unit, mix, mix, _within_pools(drawn, supply), supply)


def _rounded(spec: Spec, shares: Shares) -> Shares:
    return in_whole_documents(shares, spec.blend.target_documents) if spec.blend.target_documents else shares


def _within_pools(caps: dict[str, int], supply: Supply) -> dict[str, int]:
    return {name: min(cap, supply.pools.get(name, cap)) for name, cap in caps.items()}


def pool_size(spec: Spec, size: int) -> int:
    """Scale a source down as the budget is, so that any weight repeats it as often as in the large run."""
    budget, simulated = spec.blend.whole_target, spec.blend.simulate_tokens
    return max(1, math.ceil(Fraction(size * budget, simulated))) if budget and simulated else size


def tolerated_epochs(spec: Spec, source: str) -> float:
    """Give the epochs above which a weight is refused or clamped.

    `simulate_tokens` rests on estimates, whose error must not overrule a weight that the large run would accept.
    """
    return spec.sources[source].entry.max_epochs * (_ESTIMATE_MARGIN if spec.blend.simulate_tokens else 1)


def most_drawn(spec: Spec, source: str, size: int) -> int:
    return math.floor(Fraction(str(spec.sources[source].entry.max_epochs)) * size)


def _allowed_shares(spec: Spec, asked: Shares, supply: Supply) -> Shares:
    """Apply `over_max_epochs: redistribute`, if the blend has it."""
    if not (target := spec.blend.target) or spec.blend.over_max_epochs == "fail":
        return asked
    room = {}
    for name, size in supply.sizes.items():
        if asked.get(name):
            before, drawn = supply.spent.get(name, Spent()).drawn, cap_of(target, asked[name])
            is_tolerated = before + drawn <= tolerated_epochs(spec, name) * size
            room[name] = max(drawn if is_tolerated else 0, most_drawn(spec, name, size) - before)
    if shares := within_limits(spec.whole_tree, asked, {name: Fraction(size, target) for name, size in room.items()}):
        return shares
    raise DataError(
        f"Within their `max_epochs` the sources give {sum(room.values()):,} {spec.blend.unit} "
        f"({some_of(f'{name} {size:,}' for name, size in room.items())}), and the budget is {target:,}. "
        f"Lower `{spec.blend.unit.key}`, raise `max_epochs`, or add data."
    )
