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
    leaves = [member.leaves() if isinstance(member, Group) else [member] for member in group.members]
    sizes = [max(1, sum(tokens[source.name] for source in sources)) for sources in leaves]
    if group.temperature == 1:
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
    total = target_tokens or max(tokens[name] / share for name, share in shares.items())
    return {name: math.ceil(total * share) for name, share in shares.items()}
