"""From weights to shares, caps and epochs, in exact arithmetic."""

import math
from collections.abc import Mapping
from fractions import Fraction

from tokenblend.spec.tree import Group, Source


def sized_sources(group: Group) -> list[Source]:
    """The sources whose size decides a weight."""
    if len(group.members) > 1 and group.members[0].weight is None:
        return list(group.leaves())
    return [source for member in group.members if isinstance(member, Group) for source in sized_sources(member)]


def shares(group: Group, tokens: Mapping[str, int]) -> dict[str, Fraction]:
    """Each source's part of the blend. `tokens` must cover `sized_sources`."""
    weights = _member_weights(group, tokens)
    total = sum(weights)
    result: dict[str, Fraction] = {}
    for member, weight in zip(group.members, weights, strict=True):
        inner = shares(member, tokens) if isinstance(member, Group) else {member.name: Fraction(1)}
        result |= {name: share * weight / total for name, share in inner.items()}
    return result


def _member_weights(group: Group, tokens: Mapping[str, int]) -> list[Fraction]:
    if len(group.members) == 1 or group.members[0].weight is not None:
        return [Fraction(member.weight or 1) for member in group.members]
    leaves = map(_leaves, group.members)
    sizes = [max(1, sum(tokens[source.name] for source in sources)) for sources in leaves]
    if group.temperature is None or group.temperature == 1:
        return [Fraction(size) for size in sizes]
    # Rounded, so that the last bit of one machine's `pow` cannot move a cap.
    return [Fraction(f"{max((size / max(sizes)) ** (1 / group.temperature), 1e-18):.9g}") for size in sizes]


def cap_tokens(target_tokens: int, share: Fraction) -> int:
    return math.ceil(target_tokens * share)


def drawn_tokens(
    target_tokens: int | None, shares: Mapping[str, Fraction], tokens: Mapping[str, int]
) -> dict[str, int]:
    """What one pass over the blend draws from each source.

    Without a budget, a pass lasts until every source has been seen whole.
    """
    total = target_tokens or max(tokens[name] / share for name, share in shares.items() if share)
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
