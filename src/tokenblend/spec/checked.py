"""A checked blend, as the steps see it: its sources, its stages, and its published form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import yaml

from tokenblend.errors import BlendFileError, redact
from tokenblend.spec.model import Blend
from tokenblend.spec.tree import Group, Source, reweighted
from tokenblend.spec.yaml_text import Place

HOW_IT_RUNS = {"workers", "scheduler", "cluster"}
_PUBLIC_STORAGE_OPTIONS = {"anon", "endpoint_url", "profile", "project", "account_name", "requester_pays"}


class Base(NamedTuple):
    """Where the blend that another `extends` publishes and caches."""

    file: str
    output_dir: str
    store: str
    lends_output_dir: bool
    """Whether the other states no `output_dir` of its own."""


class Sweep(NamedTuple):
    """The variants to prepare in place of the blend itself: so many drawn ones, or those that are listed."""

    variants: int
    seed: int
    listed: dict[str, "Spec"]
    """A table's rows, and after the draw step all variants."""
    table: str | None
    """The file that listed them."""
    around: "Spec | None" = None
    """The proposal around which new variants are drawn, in place of the blend."""


@dataclass(frozen=True)
class Spec:
    blend: Blend
    name: str
    file: str | None
    tree: Group
    sources: dict[str, Source]
    """Those that a run reads, in the file's order. One at weight 0 is read for its validation, or for `caps`."""
    store: str
    benchmarks: list[Source]
    """Their entries are of the class `Benchmark`."""
    whole_tree: Group
    """With the entries at weight 0, which `tree` leaves out."""
    base: Base | None = None
    stages: dict[str, "Spec"] = field(default_factory=dict)
    """Each stage as a blend of its own, whose budget and `tree` are the stage's."""
    stage: str | None = None
    sweep: Sweep | None = None
    foreign_code: str | None = None
    """What would run code on the word of a URL or of a recorded config, which nobody has said to trust."""
    listed_outputs: tuple[str, ...] = ()
    """`outputs` in the file's order. A run shows how to use the first."""

    def refuse_foreign_code(self) -> None:
        if self.foreign_code:
            raise BlendFileError(
                f"{redact(self.foreign_code)} runs code or gets a secret, which only a local blend file may ask for. "
                "If you have read it and trust it, add --trust-code to the command, or `trust_code=True` in Python."
            )

    def function_names(self, sources: Iterable[Source]) -> list[str]:
        """List the user's functions that these sources, the benchmarks and the scores run."""
        names = [source.entry.map for source in (*sources, *self.benchmarks)]
        names += [score.function for score in self.blend.scores.values()]
        return sorted(set(filter(None, names)))

    def on_this_machine(self) -> "Spec":
        return replace(self, blend=self.blend.model_copy(update={"scheduler": None, "cluster": None}))

    def with_keys(self, place: str, **keys: Any) -> "Spec":
        """Replace top-level keys by values that have been checked. A mistake in `weights` is blamed on `place`."""
        blend = self.blend.model_copy(update=keys)
        return self.with_tree(blend, reweighted(self.whole_tree, blend.weights, lambda _: place))

    def with_sources_of(self, others: Iterable["Spec"]) -> "Spec":
        """Make this blend read the sources that `others` do."""
        names = {name for other in others for name in other.sources}
        return replace(self, sources={one.name: one for one in self.whole_tree.leaves() if one.name in names})

    def with_tree(self, blend: Blend, whole_tree: Group) -> "Spec":
        tree = whole_tree.in_use()
        read = {source.name for source in tree.leaves()} | blend.caps.keys()
        sources = {
            source.name: source
            for source in whole_tree.leaves()
            if source.name in read or (blend.shares_validation and source.entry.validation)
        }
        return replace(self, blend=blend, tree=tree, whole_tree=whole_tree, sources=sources)

    def as_yaml(self, sampling: str, after: Sequence[str] = ()) -> str:
        """Write the blend as one self-contained file, without secrets.

        It names the sample order that was used, and the very versions that `after` stood for.
        """
        left_out = HOW_IT_RUNS | ({self.blend.unit.key} if self.blend.stages else set())
        data = self.blend.model_dump(mode="json", exclude_unset=True, exclude=left_out)
        first = {key: data[key] for key in ("tokenizer", "output_dir")} | {"sampling": sampling}
        data.pop("sampling", None)
        data |= {"after": list(after)} if after else {}
        return yaml.safe_dump(_without_secrets(first | data), sort_keys=False, allow_unicode=True)


def with_stages(spec: Spec, locate: Callable[[Place], str]) -> Spec:
    blend, stages = spec.blend, {}
    for number, stage in enumerate(listed := blend.stages or []):
        # A stage does not list later ones, so that adding one leaves it as it is. A simulation rests on them all,
        # and so does the hash by which Megatron knows its logits.
        so_far = listed if blend.simulate_tokens or blend.outputs.megatron_logits else listed[: number + 1]
        place = f"{locate(('stages', number))}, stage {stage.name}"
        tree = spec.with_keys(place, weights=blend.weights | stage.weights).whole_tree
        own = blend.model_copy(update={"stages": so_far, stage.unit.key: stage.target})
        stages[stage.name] = replace(spec.with_tree(own, tree), stage=stage.name)
    whole_run = blend.model_copy(update={listed[0].unit.key: blend.whole_target})
    return replace(spec.with_sources_of(stages.values()), blend=whole_run, stages=stages)


def _without_secrets(value: Any, key: str = "") -> Any:
    if key in ("where", "by", "chat_template_kwargs") or key.endswith("_template"):
        return value  # a URL in these is compared or printed, never opened, and hiding its query would change the data
    if key == "storage_options":
        value = {name: option for name, option in value.items() if name in _PUBLIC_STORAGE_OPTIONS}
    if isinstance(value, dict):
        return {name: _without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value
