"""The steps that a sweep adds to the DAG. Its sources are prepared once, at the most that any variant draws."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.experiments.tables import table_bytes
from tokenblend.experiments.variants import drawn_variants
from tokenblend.export.merge import MergedSource
from tokenblend.export.shares import source_records
from tokenblend.export.trainers import trainer_arguments
from tokenblend.fs.folder import Folder
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.budget import make_budget
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import Step
from tokenblend.store.layout import SWEEP, SWEEP_INDEX
from tokenblend.versions.write import Published


class Variants(msgspec.Struct, frozen=True):
    blend: ResolvedBlend
    specs: dict[str, Spec]


@dataclass(frozen=True)
class Draw(Step[Variants]):
    """Decides on the variants, and on caps that serve them all."""

    task = "draw"
    blend: ResolvedBlend

    def make(self) -> Variants:
        spec, blend = self.context.spec, self.blend
        assert spec.sweep
        specs = spec.sweep.listed or drawn_variants(spec, blend.budget.asked[""])
        asked = {name: blend.asked_shares(variant) for name, variant in specs.items()}
        return Variants(blend.with_budget(make_budget(spec, asked, blend.budget.supply)), specs)


def settle_variants(
    specs: Mapping[str, Spec], blend: ResolvedBlend, merged: Mapping[str, MergedSource]
) -> dict[str, tuple[Spec, ResolvedBlend]]:
    """Give each variant the shared caps, so that its config.yaml makes it again. All are checked before any is made."""
    caps, settled = {name: cap for name, cap in blend.caps.items() if cap}, {}
    for name, spec in specs.items():
        settled[name] = spec.with_keys(name, caps=caps), blend.with_budget(blend.budget.of_variant(name))
        try:
            source_records(*settled[name], merged)
        except DataError as error:
            raise DataError(f"Variant {name}: {error}") from None
    return settled


@dataclass(frozen=True)
class WriteIndex(Step[bool]):
    """Writes the weights, and what a job array needs. Its output is whether any of that changed."""

    task = "index"
    specs: Mapping[str, Spec]
    variants: Mapping[str, Published]

    def make(self) -> bool:
        return _write_index(self.context.spec, self.specs, self.variants)

    def was_cached(self, output: bool) -> bool:
        return not output


def _write_index(spec: Spec, specs: Mapping[str, Spec], variants: Mapping[str, Published]) -> bool:
    folder = Folder(spec.blend.output_dir) / SWEEP
    weights = {name: {one.name: one.weight for one in made.manifest.sources} for name, made in variants.items()}
    sources = [name for name in spec.sources if any(mix.get(name) for mix in weights.values())]
    arguments = {
        name: trainer_arguments(made.manifest, specs[name].blend, redact(made.folder.url))
        for name, made in variants.items()
    }
    listed = [
        {
            "name": name,
            "output_dir": redact(specs[name].blend.output_dir),
            "version": made.manifest.version,
            "content_id": made.manifest.content_id,
            "weights": {source: weights[name].get(source, 0.0) for source in sources},
            "trainer_arguments": arguments[name],
        }
        for name, made in variants.items()
    ]
    files = {
        "weights.csv": table_bytes(
            sources, {name: [mix.get(one, 0.0) for one in sources] for name, mix in weights.items()}
        )
    }
    for trainer in next(iter(arguments.values())):
        lines = [one.get(trainer, "\n") for one in arguments.values()]
        if all(line.startswith("-") and "\n" not in line for line in lines):
            files[f"arguments/{trainer}.txt"] = "".join(f"{line}\n" for line in lines).encode(
                "utf-8", "surrogateescape"
            )
    made_with = {"blend": spec.file, "tokenizer": spec.blend.tokenizer, "store": spec.store}
    index = {key: value and redact(value) for key, value in made_with.items()} | {"variants": listed}
    files[SWEEP_INDEX] = json.dumps(index, indent=1).encode() + b"\n"
    own = (f"arguments/{file.name}" for file in (folder / "arguments").files() if file.name.endswith(".txt"))
    folder.delete(*(name for name in own if name not in files))
    changed = {name: data for name, data in files.items() if folder.read_if_there(name) != data}
    if "weights.csv" in changed and spec.sweep and spec.sweep.table == redact(folder.path("weights.csv")):
        folder.write("weights.given.csv", folder.read("weights.csv"))  # the user's own, about to be rewritten
    for name, data in changed.items():
        folder.write(name, data)
    return bool(changed)
