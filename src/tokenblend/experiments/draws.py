"""Draws one variant's shares at random."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from tokenblend.spec.budget import within_limits
from tokenblend.spec.tree import Group, Source

_CONCENTRATIONS = (0.5, 5.0)
"""For each member of a group. The least gives lopsided mixes, and the greatest stays near the centre."""
_LEAST_CONCENTRATION = 0.3
"""Below this, a small source would be next to nothing in nearly every variant."""
_LEAST_SHARE = 0.002
_MOST_LOWERED = 0.98


def draw_shares(
    tree: Group, centre: Mapping[str, float], limits: Mapping[str, Fraction], random: "np.random.RandomState"
) -> dict[str, float]:
    concentration = float(np.exp(random.uniform(*np.log(_CONCENTRATIONS))))
    shares = _draw(tree, centre, concentration, random)
    if any(share > limits.get(name, 1) for name, share in shares.items()):
        shares = _below_limits(tree, shares, limits, random)
    return {name: float(f"{share:.6g}") for name, share in shares.items()}


def _below_limits(
    tree: Group, shares: dict[str, float], limits: Mapping[str, Fraction], random: "np.random.RandomState"
) -> dict[str, float]:
    """Give a source that is over its limit any share below it. Clamped, all such draws would have the same one."""
    asked = {name: Fraction(share) for name, share in shares.items()}
    room = {name: min(limits.get(name, Fraction(1)), Fraction(1)) for name in shares}
    not_lowered = list(shares)
    while allowed := within_limits(tree, asked, room):
        full = [name for name in not_lowered if allowed[name] >= room[name]]
        if not full:
            return {name: float(share) for name, share in allowed.items()}
        name = full[random.randint(len(full))]
        spare = sum(room.values()) - 1  # the others must be able to make up for it
        room[name] -= Fraction(random.uniform(0, _MOST_LOWERED)) * min(room[name], spare)
        not_lowered.remove(name)
    return shares  # the sources cannot fill the budget, which the run reports


def _draw(
    node: Group | Source, centre: Mapping[str, float], concentration: float, random: "np.random.RandomState"
) -> dict[str, float]:
    """Draw the members' shares from a Dirichlet distribution around the centre's, and likewise within each member."""
    if isinstance(node, Source):
        return {node.name: 1.0}
    held = node.sources_by_name()
    prior = np.array([sum(centre[name] for name in held[member.name]) for member in node.members])
    prior /= prior.sum()
    drawn = random.dirichlet(np.maximum(concentration * len(prior) * prior, _LEAST_CONCENTRATION))
    drawn = np.maximum(drawn, np.minimum(_LEAST_SHARE, prior))
    return {
        name: share * part
        for member, share in zip(node.members, (drawn / drawn.sum()).tolist(), strict=True)
        for name, part in _draw(member, centre, concentration, random).items()
    }
