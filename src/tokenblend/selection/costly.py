"""A filter that costs too much to be shown whole chunks, such as one that runs a model."""

from collections.abc import Sequence

import numpy as np

from tokenblend.selection.candidates import Candidates
from tokenblend.selection.filters.filter import Filter, Flags


class CostlyFilter(Filter, frozen=True):
    """`take` asks it in sample order, after every other filter, and only until the limits are met.

    It stays in the driver, and sends its own jobs. Its answer for a document must not depend on the others.
    """

    def drops_candidates(self, candidates: Candidates) -> Flags:
        raise NotImplementedError


def apply_costly(filters: Sequence[CostlyFilter], candidates: Candidates, asked: Flags) -> dict[str, Flags]:
    """Flag, by reason, those of the `asked` candidates that are dropped. Each filter gets what the last has left."""
    left, dropped = np.flatnonzero(asked), dict[str, Flags]()
    for filter in filters:
        drops = filter.drops_candidates(candidates[left])
        dropped.setdefault(filter.reason, np.zeros(len(candidates), bool))[left[drops]] = True
        left = left[~drops]
    return dropped
