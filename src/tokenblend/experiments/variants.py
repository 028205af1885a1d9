"""The variants of a sweep: the blend's own weights, and others that are drawn or read from a table."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenblend.errors import BlendFileError, redact
from tokenblend.experiments.draws import draw_shares
from tokenblend.experiments.sweep_index import GIVEN_WEIGHTS, PAGE, WEIGHTS, Entry
from tokenblend.experiments.tables import Table, read_shares, read_table
from tokenblend.export.formats.megatron import seed_of as trainer_seed
from tokenblend.hashing import key_of, seed_of
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.budget import as_weights, most_drawn
from tokenblend.spec.checked import Spec, Sweep
from tokenblend.spec.loading import load_spec
from tokenblend.spec.sizes import MOST_WEIGHTS
from tokenblend.spec.tree import Group, Source
from tokenblend.store.layout import SWEEP, SWEEP_INDEX
from tokenblend.wording import some_of

MOST_VARIANTS = 10_000
_OWN_NAMES = (WEIGHTS, GIVEN_WEIGHTS, SWEEP_INDEX, PAGE, "arguments")
_LISTED_BASELINES = 3
_SAME_WEIGHT = 1e-6
_LEAST_CENTRE = 0.002
"""A round around a proposal still tries the sources that the proposal leaves out."""

Location = str | os.PathLike[str]
Mix = Mapping[str, float]


class Variant(NamedTuple):
    """Its fields are as in the index."""

    spec: Spec
    asked: dict[str, float]
    drawn_with: str | None = None
    repeat: int = 0
    is_baseline: bool = False


def as_sweep(
    spec: Spec, variants: int | None, weights: Location | None, seed: int | None = None, around: Location | None = None
) -> Spec:
    """Turn a blend into a sweep of so many drawn variants, or of the rows of a table."""
    if (variants is None) == (weights is None):
        raise BlendFileError("Give either a number of variants (--variants N) or a table of them (--weights FILE).")
    if weights is not None and (seed is not None or around is not None):
        flag = "--around" if seed is None else "--sweep-seed"
        raise BlendFileError(f"{flag} is for drawn variants, and with --weights none are drawn. Leave it out.")
    if spec.stages:
        raise BlendFileError("A sweep varies one set of weights, and this blend has `stages`. Sweep one, with `after`.")
    if not spec.blend.target:
        raise BlendFileError("A sweep needs the budget of one variant. Give --target-tokens, or set it in the file.")
    spec = spec.with_keys("blend", shared_validation=True)
    clamping = spec.with_keys("blend", over_max_epochs="redistribute")  # only a table's rows may be refused
    if weights is not None:
        table = read_table(weights)
        _check_count(spec, len(table.rows))
        listed = _listed_variants(spec, table)
        sweep = Sweep(len(listed), 0, listed, table.shown)
        return replace(clamping.with_sources_of([spec, *listed.values()]), sweep=sweep)
    _check_count(spec, variants or 0)
    proposal = spec if around is None else _proposal(spec, around)
    if len({source.name for blend in (spec, proposal) for source in blend.tree.leaves()}) < 2:
        raise BlendFileError("A sweep needs two sources or more with a weight above 0.")
    sweep = Sweep(variants or 0, spec.blend.seed if seed is None else seed, {}, None, proposal if around else None)
    return replace(clamping.with_sources_of([spec, proposal]), sweep=sweep)


def _proposal(spec: Spec, file: Location) -> Spec:
    proposal = load_spec(os.fspath(file))
    known = {source.name for source in spec.whole_tree.leaves()}
    if unknown := [source.name for source in proposal.tree.leaves() if source.name not in known]:
        raise BlendFileError(
            f"--around {redact(os.fspath(file))} weighs {some_of(unknown)}, which {spec.name} does not have. Give a "
            "proposal that `fit` made for this blend."
        )
    return proposal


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


def choose_variants(
    spec: Spec, blend: ResolvedBlend, own: Mix, sizes: Mapping[str, int], known: Mapping[str, Entry]
) -> dict[str, Variant]:
    """Give the variants. `own` has the blend's shares, and `known` the variants that its folder has had."""
    assert spec.sweep
    if spec.sweep.table:
        variants = _with_baselines(spec, blend, own, known)
    else:
        variants = _drawn_variants(spec, own, _centre(spec, blend), sizes, known)
    repeats = Counter[object]()
    for entry in known.values():
        key = _key(entry.asked or entry.weights)
        repeats[key] = max(repeats[key], entry.repeat + 1)
    for name, variant in variants.items():
        key = _key(variant.asked)
        repeat = known[name].repeat if name in known else repeats[key]
        repeats[key] = max(repeats[key], repeat + 1)
        variants[name] = variant._replace(
            spec=_seeded(variant.spec, repeat), repeat=repeat, is_baseline=key == _key(own)
        )
    return variants


def _key(mix: Mix) -> tuple[tuple[str, float], ...]:
    return tuple(sorted((name, round(share, 9)) for name, share in mix.items() if share))


def _shares_of(blend: ResolvedBlend, spec: Spec) -> dict[str, float]:
    return {name: float(share) for name, share in blend.asked_shares(spec).items()}


def _centre(spec: Spec, blend: ResolvedBlend) -> dict[str, float]:
    return _shares_of(blend, (spec.sweep and spec.sweep.around) or spec)


def _seeded(spec: Spec, repeat: int) -> Spec:
    """Give a repeat a seed of its own. All other variants have the blend's, so that only their weights differ."""
    if not repeat:
        return spec
    seed = (trainer_seed(spec.blend.trainer) + repeat - 1) % (2**32 - 1) + 1
    return spec.with_keys(spec.name, trainer=spec.blend.trainer.model_copy(update={"seed": seed}))


def _at_shares(spec: Spec, name: str, mix: Mix, drawn_with: str | None = None) -> Variant:
    asked = {source: share for source, share in mix.items() if share}
    if gone := [source for source in asked if source not in spec.sources]:
        raise BlendFileError(
            f"Variant {name} was made with {some_of(gone)}, which the blend now leaves out, and a name keeps its "
            "weights. Give that a weight again, or begin another sweep with --output-dir."
        )
    return Variant(_variant(spec, name, as_weights(spec.whole_tree, asked), name), asked, drawn_with)


def _with_baselines(spec: Spec, blend: ResolvedBlend, own: Mix, known: Mapping[str, Entry]) -> dict[str, Variant]:
    """Follow a table's rows with repeats of the blend's own weights, so that each row keeps its line in a job array."""
    assert spec.sweep
    variants = {name: Variant(listed, _shares_of(blend, listed)) for name, listed in spec.sweep.listed.items()}
    for name, variant in variants.items():  # before any work; `check_variants` has the last word
        if name in known and known[name].asked and not is_same_mix(known[name].weights, variant.asked):
            refuse_other_weights(variant.spec, known[name].asked or {}, variant.asked)
    taken = {name.casefold() for name in variants}
    taken |= {name.casefold() for name, entry in known.items() if _key(entry.asked or entry.weights) != _key(own)}
    free = (name for name in map("baseline-{}".format, itertools.count(1)) if name not in taken)
    missing = _LISTED_BASELINES - sum(_key(variant.asked) == _key(own) for variant in variants.values())
    return variants | {name: _at_shares(spec, name, own) for name in itertools.islice(free, max(missing, 0))}


def drawn_name(number: int) -> str:
    return f"run-{number:03d}"


def _round_key(spec: Spec, centre: Mix) -> str:
    return key_of(spec.sweep and spec.sweep.seed, _key(centre))[:12]


def _drawn_variants(
    spec: Spec, own: Mix, centre: Mix, sizes: Mapping[str, int], known: Mapping[str, Entry]
) -> dict[str, Variant]:
    """Draw those that are not known yet. Each has its own seed, so a larger sweep starts with a smaller one's."""
    assert spec.sweep and spec.blend.target
    limits = {name: Fraction(most_drawn(spec, name, size), spec.blend.target) for name, size in sizes.items()}
    prior = dict.fromkeys(own, _LEAST_CENTRE) | dict(centre)
    tree, this_round = _at_shares(spec, "", prior).spec.tree, _round_key(spec, centre)
    variants, counts = {}, Counter[object]()
    for number in range(spec.sweep.variants):
        name = drawn_name(number)
        if name in known:
            variant = _at_shares(spec, name, known[name].asked or known[name].weights, known[name].drawn_with)
        elif counts[_key(own)] < max(1, number.bit_length() - 1):  # at 0, 4, 8, 16, 32 and so on
            variant = _at_shares(spec, name, own, this_round)
        elif not counts[_key(centre)]:
            variant = _at_shares(spec, name, centre, this_round)
        else:
            # Unlike NumPy's newer generators, RandomState gives the same numbers in every release.
            random = np.random.RandomState(seed_of(spec.sweep.seed, SWEEP, number) % 2**32)
            variant = _at_shares(spec, name, draw_shares(tree, prior, limits, random), this_round)
        variants[name] = variant
        counts[_key(variant.asked)] += 1
    if spec.sweep.around and all(variant.drawn_with != this_round for variant in variants.values()):
        have = next_drawn_number(known)
        raise BlendFileError(
            f"--variants counts all rounds, and this sweep has {have:,} already. To add {len(variants):,} around the "
            f"proposal, give --variants {have + len(variants)}."
        )
    return variants


def next_drawn_number(known: Mapping[str, Entry]) -> int:
    return next(number for number in itertools.count() if drawn_name(number) not in known)


def cautions(spec: Spec, blend: ResolvedBlend, variants: Mapping[str, Variant]) -> Iterator[str]:
    """Say when the variants, which keep their weights, are not what this command would have drawn."""
    rounds = {variant.drawn_with for variant in variants.values()}
    if not any(variant.is_baseline for variant in variants.values()):
        yield (
            "The variants keep the weights that they were made with, and none has the blend's own. Raise --variants: "
            "the first new ones will have them."
        )
    elif None not in rounds and _round_key(spec, _centre(spec, blend)) not in rounds:
        yield "The variants keep the weights that they were made with. For new draws, raise --variants."


def _first_change(before: Mix, now: Mix) -> str | None:
    return next((name for name in (*before, *now) if abs(before.get(name, 0) - now.get(name, 0)) > _SAME_WEIGHT), None)


def is_same_mix(mix: Mix, other: Mix) -> bool:
    return _first_change(mix, other) is None


def refuse_other_weights(variant: Spec, before: Mix, now: Mix) -> None:
    if source := _first_change(before, now):
        raise BlendFileError(
            f"Variant {variant.name} was made with {before.get(source, 0):.4%} of {source}, and would now have "
            f"{now.get(source, 0):.4%}. Its losses would be paired with the wrong weights, so nothing was published. "
            "Give a table's row a new name, or begin another sweep with --output-dir."
        )
