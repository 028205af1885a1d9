"""The blend that a proposal extends: where it is, its real budget, and the shares that its sources can fill."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.experiments.sweep_index import SweepIndex, read_index
from tokenblend.experiments.variants import is_same_mix, next_drawn_number
from tokenblend.fs.folder import Folder
from tokenblend.spec.budget import Shares, as_weights, shares, sized_sources, within_limits
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import absolute, load_spec
from tokenblend.store.layout import SWEEP
from tokenblend.tools.plan import plan
from tokenblend.wording import short_count, some_of

_MANY_EPOCHS = 4


def _folder_of(weights_url: str) -> str:
    return weights_url.rpartition("/")[0]


def index_beside(weights_url: str) -> SweepIndex:
    """Read the index of the sweep that wrote a table of weights. It is empty if none did."""
    return read_index(Folder(_folder_of(weights_url)))


def _overridden(spec: Spec, index: SweepIndex) -> Iterator[tuple[str, str, str]]:
    """Give each key whose flag the sweep was made with, that value, and the blend file's."""
    for key, swept, own in (("tokenizer", index.tokenizer, spec.blend.tokenizer), ("store", index.store, spec.store)):
        if swept and swept != redact(own):
            yield key, swept, redact(own)


def unlike_the_sweep(spec: Spec, index: SweepIndex) -> Iterator[str]:
    """Warn if the sweep was made with flags that overrode the blend file, which the proposal extends as it is."""
    for key, swept, own in _overridden(spec, index):
        yield f"The sweep's {key} was {swept}, and the proposal's is {own}. For the same, run it with --{key}."


def next_round(spec: Spec, index: SweepIndex, weights_url: str, proposal: str | None, more: int) -> str:
    """Give the command that adds so many variants to the sweep."""
    words = ["tokenblend", "sweep", spec.file or "", "--variants", str(next_drawn_number(index.entries) + more)]
    if proposal:
        words += ["--around", proposal]
    for key, swept, _ in _overridden(spec, index):
        words += [f"--{key}", swept]
    if index.target and (index.target, index.unit) != (spec.blend.target, spec.blend.unit.value):
        words += [f"--target-{index.unit}", str(index.target)]
    if (output_dir := _folder_of(weights_url).removesuffix(f"/{SWEEP}")) != spec.blend.output_dir:
        words += ["--output-dir", output_dir]
    return shlex.join(map(redact, words))


def load_base(blend: str | os.PathLike[str] | None, index: SweepIndex, weights_url: str) -> Spec | None:
    if blend is not None:
        return load_spec(os.fspath(blend))
    if index.blend is None:
        return None
    try:
        return load_spec(absolute(index.blend, _folder_of(weights_url)))
    except BlendFileError as error:
        raise BlendFileError(
            f"Cannot use the blend that this sweep was made from; give it with --blend. {error}"
        ) from None


@dataclass(frozen=True)
class Base:
    spec: Spec
    sizes: dict[str, int]
    """Of the sources in the runs, in the budget's unit. Empty without a budget."""
    asked: Shares
    """What the blend's weights ask for. For stages, over all of them."""

    @property
    def budget(self) -> int | None:
        return _real_budget(self.spec)

    def limits(self) -> dict[str, float]:
        """Give the largest share of each source whose `max_epochs` bounds it."""
        if not (budget := self.budget):
            return {}
        limits = {
            source.name: _share_within(source.entry.max_epochs * self.sizes[source.name], budget)
            for source in self.spec.whole_tree.leaves()
            if source.name in self.sizes
        }
        if len(limits) == len(self.sizes) and (total := sum(limits.values())) < 1:
            raise BlendFileError(
                f"{redact(self.spec.file or '')}: within `max_epochs`, the sources give about "
                f"{short_count(total * budget)} of the {short_count(budget)} {self.spec.blend.unit}. Raise "
                "`max_epochs`, lower the budget, or add data."
            )
        return {name: limit for name, limit in limits.items() if limit < 1}

    def own_shares(self) -> dict[str, float]:
        """Give the shares that the blend would have at the real budget, within the limits."""
        limits = {name: Fraction(str(limit)) for name, limit in self.limits().items()}
        allowed = within_limits(self.spec.whole_tree, self.asked, limits) or self.asked
        return {name: float(share) for name, share in allowed.items()}

    def swept_shares(self, index: SweepIndex) -> dict[str, float] | None:
        """Give the shares that the blend's own weights had in a sweep, whose limits may rest on other sizes."""
        own = {name: float(share) for name, share in self.asked.items()}
        return next((entry.weights for entry in index.entries.values() if is_same_mix(entry.asked or {}, own)), None)

    def epochs(self, shares: Mapping[str, float]) -> dict[str, float]:
        budget = self.budget or 0
        return {name: shares[name] * budget / max(size, 1) for name, size in self.sizes.items()}

    def cautions(self, shares: Mapping[str, float]) -> Iterator[str]:
        weighted = (source.name for source in self.spec.tree.leaves())
        if untried := [name for name in weighted if name not in shares]:
            yield f"The runs have no weights for {some_of(untried)}, so the proposal leaves that out of the blend."
        if self.spec.stages:
            yield "The proposal is one set of weights for the whole budget, so it replaces the blend's `stages`."
        if not self.budget:
            yield "The blend has no `target_tokens`, so the proposal was not held to `max_epochs`. Give it a budget."
        limited = {
            source.name for source in self.spec.whole_tree.leaves() if "max_epochs" in source.entry.model_fields_set
        }
        if repeated := [
            f"{name} {epochs:.1f} times"
            for name, epochs in self.epochs(shares).items()
            if epochs > _MANY_EPOCHS and name not in limited
        ]:
            yield f"At the real budget the proposal repeats {some_of(repeated)}. Set `max_epochs` to limit that."

    def proposal_keys(self, shares: Mapping[str, float] | None) -> dict[str, Any]:
        """Give the keys that turn the base into the real run, at these shares or else at its own."""
        if shares is None and self.spec.stages and not self.spec.blend.simulate_tokens:
            return {}
        keys = _at_real_budget(self.spec)
        if self.budget:
            keys["over_max_epochs"] = "redistribute"  # a source may be smaller than its estimate
        if shares is None and not self.spec.stages:
            return keys
        return keys | {"weights": as_weights(self.spec.whole_tree, shares or self.own_shares())}


def measure_base(spec: Spec, sources: list[str]) -> Base:
    """Find the sizes that the limits and the weights need, as `plan` does, also of sources at weight 0."""
    parts = list(spec.stages.values()) or [spec]
    bounded = sources if _real_budget(spec) else []
    sizes = _sizes(spec, [*bounded, *(source.name for part in parts for source in sized_sources(part.tree))])
    asked: defaultdict[str, Fraction] = defaultdict(Fraction)
    for part in parts:
        length = Fraction(part.blend.target or 1, spec.blend.target or 1)
        for name, share in shares(part.tree, sizes).items():
            asked[name] += share * length
    return Base(spec, {name: sizes[name] for name in bounded}, dict(asked))


def _sizes(spec: Spec, sources: list[str]) -> dict[str, int]:
    if not sources:
        return {}
    equal = {"weights": as_weights(spec.whole_tree, dict.fromkeys(sources, 1)), "over_max_epochs": "fail"}
    base = {"extends": spec.file, "output_dir": spec.blend.output_dir}  # a plan publishes nothing
    planned = plan(base | _at_real_budget(spec) | equal).sources
    # A source that has a size may still have an error: that these made-up weights repeat it too often.
    if failed := next((source for source in planned if source.error and not source.available_tokens), None):
        raise DataError(f"The proposal needs the size of {failed.name}: {failed.error}")
    return {source.name: spec.blend.unit.of(source.available_tokens, source.available_documents) for source in planned}


def _share_within(tokens: float, budget: int) -> float:
    """Give a share of six decimals that draws at most `tokens`, although a run rounds each draw up."""
    return max(0, math.floor(1e6 * (math.floor(tokens) - 0.5) / budget)) / 1e6


def _real_budget(spec: Spec) -> int | None:
    return spec.blend.simulate_tokens or spec.blend.target


def _at_real_budget(spec: Spec) -> dict[str, Any]:
    """Give the keys that undo what made the base a small run. The budget also replaces any stages."""
    keys: dict[str, Any] = {spec.blend.unit.key: budget} if (budget := _real_budget(spec)) else {}
    if spec.blend.simulate_tokens:
        keys["simulate_tokens"] = None
    if spec.blend.caps:
        keys["caps"] = {}
    return keys
