"""The variants of a sweep: weightings that are drawn around a blend's own, or read from a table."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

import numpy as np

from tokenblend.errors import BlendFileError
from tokenblend.experiments.tables import Table, read_shares, read_table
from tokenblend.hashing import seed_of
from tokenblend.spec.budget import Shares, as_weights
from tokenblend.spec.checked import Spec, Sweep
from tokenblend.spec.sizes import MOST_WEIGHTS
from tokenblend.spec.tree import Group, Source
from tokenblend.store.layout import SWEEP
from tokenblend.wording import some_of

MOST_VARIANTS = 10_000
_OWN_NAMES = ("weights.csv", "weights.given.csv", "index.json", "arguments")
_CONCENTRATIONS = (0.5, 5.0)
"""For each member of a group. The least gives lopsided mixes, and the greatest stays near the blend's own."""
_LEAST_CONCENTRATION = 0.3
"""Below this, a small source would be next to nothing in nearly every variant."""
_LEAST_SHARE = 0.002


def as_sweep(spec: Spec, variants: int | None, weights: str | os.PathLike[str] | None, seed: int | None = None) -> Spec:
    """Turn a blend into a sweep of so many drawn variants, or of the rows of a table."""
    if (variants is None) == (weights is None):
        raise BlendFileError("Give either a number of variants (--variants N) or a table of them (--weights FILE).")
    if weights is not None and seed is not None:
        raise BlendFileError("--sweep-seed seeds drawn variants, and with --weights none are drawn. Leave it out.")
    if spec.stages:
        raise BlendFileError("A sweep varies one set of weights, and this blend has `stages`. Sweep one, with `after`.")
    if not spec.blend.target:
        raise BlendFileError("A sweep needs the budget of one variant. Add `target_tokens`, or --target-tokens.")
    spec = spec.with_keys("blend", shared_validation=True)
    if weights is not None:
        table = read_table(weights)
        _check_count(spec, len(table.rows))
        listed = _listed_variants(spec, table)
        return replace(spec.with_sources_of(listed.values()), sweep=Sweep(len(listed), 0, listed, table.shown))
    _check_count(spec, variants or 0)
    if len(list(spec.tree.leaves())) < 2:
        raise BlendFileError("A sweep needs two sources or more with a weight above 0.")
    spec = spec.with_keys("blend", over_max_epochs="redistribute")
    return replace(spec, sweep=Sweep(variants or 0, spec.blend.seed if seed is None else seed, {}, None))


def _check_count(spec: Spec, variants: int) -> None:
    if not 0 < variants <= MOST_VARIANTS:
        raise BlendFileError(f"A sweep has from 1 to {MOST_VARIANTS:,} variants, not {variants:,}.")
    if variants * (sources := len(list(spec.whole_tree.leaves()))) > MOST_WEIGHTS:
        raise BlendFileError(
            f"{variants:,} variants of {sources:,} sources are over {MOST_WEIGHTS:,} weights. Make at most "
            f"{MOST_WEIGHTS // sources:,} variants, or join sources."
        )


def _variant(spec: Spec, name: str, weights: Mapping[str, float], place: str) -> Spec:
    exact = spec.blend.weights | {key: Decimal(repr(value)) for key, value in weights.items()}
    variant = spec.with_keys(place, weights=exact, output_dir=f"{spec.blend.output_dir}/{SWEEP}/{name}")
    return replace(variant, name=name, sweep=None)


def _listed_variants(spec: Spec, table: Table) -> dict[str, Spec]:
    members = spec.whole_tree.sources_by_name()
    rows = read_shares(table, members)
    columns = next(iter(rows.values())).keys()
    covered = [source for column in columns for source in members[column]]
    if twice := [source for source in covered if covered.count(source) > 1]:
        raise BlendFileError(f"{table.shown} has columns for both `{twice[0]}` and its group. Remove one.")
    if missing := [source.name for source in spec.tree.leaves() if source.name not in covered]:
        raise BlendFileError(f"{table.shown} has no column for {some_of(missing)}. Add one; 0 leaves a source out.")
    variants = {}
    for run, shares in rows.items():
        if not re.fullmatch(r"\w[\w.=+-]{0,79}", run) or run.lower() in _OWN_NAMES:
            raise BlendFileError(
                f"{table.place(run)}: `{run}` cannot name a variant's folder. Use letters, digits, `-`, `_` and `.`."
            )
        weights = _weights_above(spec.whole_tree, shares)
        variants[run] = _variant(spec, run, weights, table.place(run))
        if empty := [
            name for name, share in shares.items() if share and name not in variants[run].tree.sources_by_name()
        ]:
            raise BlendFileError(
                f"{table.place(run)}: every source of `{empty[0]}` has the weight 0. Give them columns."
            )
    return variants


def _weights_above(group: Group, shares: Mapping[str, float]) -> dict[str, float]:
    """Weigh each entry that has a column, and the groups above it. A group with a column keeps its inner weights."""
    weights = {}
    for member in group.members:
        if member.name in shares or isinstance(member, Source):
            weights[member.name] = float(f"{shares.get(member.name, 0):.12g}")
        else:
            weights |= (inner := _weights_above(member, shares))
            weights[member.name] = float(f"{sum(inner[one.name] for one in member.members):.12g}")
    return weights


def drawn_variants(spec: Spec, own: Shares) -> dict[str, Spec]:
    """Draw the variants. Each has its own seed, so a larger sweep starts with those of a smaller one."""
    assert spec.sweep
    variants = {}
    for number in range(spec.sweep.variants):
        # Unlike NumPy's newer generators, RandomState gives the same numbers in every release.
        random = np.random.RandomState(seed_of(spec.sweep.seed, SWEEP, number) % 2**32)
        concentration = float(np.exp(random.uniform(*np.log(_CONCENTRATIONS))))
        shares = {name: float(f"{share:.6g}") for name, share in _draw(spec.tree, own, concentration, random).items()}
        name = f"run-{number:03d}"
        variants[name] = _variant(spec, name, as_weights(spec.tree, shares), name)
    return variants


def _draw(node: Group | Source, own: Shares, concentration: float, random: np.random.RandomState) -> dict[str, float]:
    """Draw the members' shares from a Dirichlet distribution around their own, and likewise within each member."""
    if isinstance(node, Source):
        return {node.name: 1.0}
    held = node.sources_by_name()
    prior = np.array([float(sum(own[name] for name in held[member.name])) for member in node.members])
    prior /= prior.sum()
    drawn = random.dirichlet(np.maximum(concentration * len(prior) * prior, _LEAST_CONCENTRATION))
    drawn = np.maximum(drawn, np.minimum(_LEAST_SHARE, prior))
    return {
        name: share * part
        for member, share in zip(node.members, (drawn / drawn.sum()).tolist(), strict=True)
        for name, part in _draw(member, own, concentration, random).items()
    }
