"""The blend that a proposal extends: where it is, its real budget, and the shares that its sources can fill."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.spec.budget import as_weights
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import absolute, load_spec
from tokenblend.store.layout import SWEEP_INDEX
from tokenblend.tools.plan import plan
from tokenblend.wording import short_count, some_of

_MANY_EPOCHS = 4


def _index_beside(weights_url: str) -> dict[str, Any]:
    """Read the index of the sweep that wrote a table of weights, if one did."""
    try:
        index = json.loads(Folder(weights_url.rpartition("/")[0]).read_if_there(SWEEP_INDEX) or b"{}")
    except ValueError:  # someone else's file
        return {}
    return index if isinstance(index, dict) else {}


def _blend_of_sweep(weights_url: str) -> str | None:
    blend = _index_beside(weights_url).get("blend")
    return absolute(blend, weights_url.rpartition("/")[0]) if isinstance(blend, str) else None


def unlike_the_sweep(spec: Spec, weights_url: str) -> Iterator[str]:
    """Warn if the sweep was made with flags that overrode the blend file, which the proposal extends as it is."""
    index = _index_beside(weights_url)
    for key, own in (("tokenizer", spec.blend.tokenizer), ("store", spec.store)):
        if index.get(key, redact(own)) != redact(own):
            yield (
                f"The sweep's {key} was {index[key]}, and the proposal's is {redact(own)}. For the same, run it with "
                f"--{key}."
            )


def load_base(blend: str | os.PathLike[str] | None, weights_url: str) -> Spec | None:
    if blend is not None:
        return load_spec(os.fspath(blend))
    if (found := _blend_of_sweep(weights_url)) is None:
        return None
    try:
        return load_spec(found)
    except BlendFileError as error:
        raise BlendFileError(
            f"Cannot use the blend that this sweep was made from; give it with --blend. {error}"
        ) from None


@dataclass(frozen=True)
class Base:
    spec: Spec
    sizes: dict[str, int]
    """Of the sources in the runs, in the budget's unit. Empty without a budget."""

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

    def proposal_keys(self, shares: Mapping[str, float]) -> dict[str, Any]:
        """Give the keys that turn the base into the real run, at these shares."""
        keys = _at_real_budget(self.spec)
        if self.budget:
            keys["over_max_epochs"] = "redistribute"  # a source may be smaller than its estimate
        return keys | {"weights": as_weights(self.spec.whole_tree, shares)}


def measure_base(spec: Spec, sources: list[str]) -> Base:
    """Find the sources' sizes as `plan` does, also of those that the base has at weight 0."""
    if not _real_budget(spec):
        return Base(spec, {})
    equal = {"weights": as_weights(spec.whole_tree, dict.fromkeys(sources, 1)), "over_max_epochs": "fail"}
    base = {"extends": spec.file, "output_dir": spec.blend.output_dir}  # a plan publishes nothing
    planned = plan(base | _at_real_budget(spec) | equal).sources
    # A source that has a size may still have an error: that these made-up weights repeat it too often.
    if failed := next((source for source in planned if source.error and not source.available_tokens), None):
        raise DataError(f"The proposal's limits need the size of {failed.name}: {failed.error}")
    sizes = {source.name: spec.blend.unit.of(source.available_tokens, source.available_documents) for source in planned}
    return Base(spec, {name: size for name, size in sizes.items() if name in sources})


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
