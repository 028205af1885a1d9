"""The steps that a sweep adds to the DAG. Its sources are prepared once, at the most that any variant draws."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.experiments.sweep_index import GIVEN_WEIGHTS, PAGE, WEIGHTS, Entry, SweepIndex, read_index
from tokenblend.experiments.tables import read_shares, read_table, table_bytes
from tokenblend.experiments.variants import Variant, cautions, choose_variants, refuse_other_weights
from tokenblend.export.formats.megatron import seed_of
from tokenblend.export.merge import MergedSource
from tokenblend.export.shares import source_records
from tokenblend.export.trainers import trainer_arguments
from tokenblend.fs.folder import Folder
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.budget import make_budget
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import Step
from tokenblend.store.layout import SWEEP, SWEEP_INDEX
from tokenblend.store.manifest import read_current
from tokenblend.versions.warnings import STOPS_A_TRAINER, Concern, named_concerns
from tokenblend.versions.write import Published


class Drawn(msgspec.Struct, frozen=True):
    spec: Spec
    """The sweep, which now lists every variant."""
    blend: ResolvedBlend
    variants: dict[str, Variant]
    own: dict[str, float]
    """The shares that the blend's own weights ask for."""
    warnings: list[str]


@dataclass(frozen=True)
class Draw(Step[Drawn]):
    """Decides on the variants, and on caps that serve them all."""

    task = "draw"
    blend: ResolvedBlend
    sizes: Mapping[str, int]
    """Of the sources that are known to run out."""

    def make(self) -> Drawn:
        spec, blend = self.context.spec, self.blend
        assert spec.sweep
        own = {name: float(share) for name, share in blend.budget.asked[""].items()}
        variants = choose_variants(spec, blend, own, self.sizes, read_index(_folder_of(spec)).entries)
        specs = {name: variant.spec for name, variant in variants.items()}
        listing = replace(spec, sweep=spec.sweep._replace(listed=specs))
        asked = {name: blend.asked_shares(variant) for name, variant in specs.items()}
        budget = make_budget(listing, asked, blend.budget.supply)
        return Drawn(listing, blend.with_budget(budget), variants, own, list(cautions(spec, blend, variants)))


def sizes_found(known: Mapping[str, int], blend: ResolvedBlend, selected: SelectedBlend) -> dict[str, int]:
    """Add the sources that have run out. Sizes only shrink, so drawing again comes to an end."""
    found = list(blend.budget.supply.sizes.items())
    for name, source in selected.sources.items():
        size = blend.budget.unit.of(source.record.counts.tokens, source.record.counts.documents)
        if size < (source.request.cap or 0):
            found.append((name, size))
    return dict(sorted([*known.items(), *found], key=lambda item: -item[1]))


def check_variants(spec: Spec, variants: list[tuple[Spec, ResolvedBlend, Mapping[str, MergedSource]]]) -> None:
    """Check every variant's epochs, and that its name keeps its weights, before any is published."""
    folder, known = _folder_of(spec), _known_entries(spec)
    unlisted = [variant.name for variant, _, _ in variants if variant.name not in known]
    before = {name: entry.weights for name, entry in known.items()}
    for name, current in zip(unlisted, folder.each(lambda name: read_current(folder / name), unlisted), strict=True):
        if current:  # a sweep stopped before its index
            before[name] = {source.name: source.weight for source in current[1].sources}
    for variant, blend, merged in variants:
        try:
            weights = {record.name: record.weight for record in source_records(variant, blend, merged)}
        except DataError as error:
            raise DataError(f"Variant {variant.name}: {error}") from None
        refuse_other_weights(variant, before.get(variant.name, weights), weights)


class Indexed(msgspec.Struct, frozen=True):
    entries: dict[str, Entry]
    concerns: list[Concern]
    """Of the sweep and of all its variants."""
    changed: bool


@dataclass(frozen=True)
class WriteIndex(Step[Indexed]):
    """Writes the weights, the page, and what a job array needs."""

    task = "index"
    drawn: Drawn
    published: Mapping[str, Published]

    def make(self) -> Indexed:
        from tokenblend.experiments.sweep_page import render_sweep

        spec, folder, index = self.context.spec, _folder_of(self.context.spec), self._index()
        manifests = {name: version.manifest for name, version in self.published.items()}
        # Without what publishing said of the version before, or a second sweep would write another page.
        own = {
            name: [concern for concern in version.concerns if concern.text in version.manifest.warnings]
            for name, version in self.published.items()
        }
        concerns = []
        if not any(source.valid for manifest in manifests.values() for source in manifest.sources):
            text = "The variants have no validation set, so their losses cannot be compared. Add `validation`."
            concerns.append(Concern(text, STOPS_A_TRAINER))
        shown = [*concerns, *named_concerns(own)]
        page = render_sweep(spec, index, manifests, self.drawn.own, shown).encode("utf-8", "replace")
        files = {
            WEIGHTS: _weights_table(index),
            **dict(_argument_files(index)),
            PAGE: page,
            SWEEP_INDEX: index.encode(),
        }
        stored = (f"arguments/{file.name}" for file in (folder / "arguments").files() if file.name.endswith(".txt"))
        folder.delete(*(name for name in stored if name not in files))
        changed = {name: data for name, data in files.items() if folder.read_if_there(name) != data}
        if WEIGHTS in changed and _was_given_its_own_table(spec):
            folder.write(GIVEN_WEIGHTS, folder.read(WEIGHTS))
        for name, data in changed.items():
            folder.write(name, data)
        concerns += (Concern(text, 1) for text in self.drawn.warnings)
        concerns += named_concerns({name: version.concerns for name, version in self.published.items()})
        return Indexed(index.entries, concerns, bool(changed))

    def was_cached(self, output: Indexed) -> bool:
        return not output.changed

    def _index(self) -> SweepIndex:
        spec, known = self.context.spec, _known_entries(self.context.spec)
        entries = {name: self._entry(name, known.get(name)) for name in self.published}
        earlier = [entry for name, entry in known.items() if name not in entries]
        used = {name for entry in (*entries.values(), *earlier) for name, weight in entry.weights.items() if weight}
        sources = [source.name for source in spec.whole_tree.leaves() if source.name in used]
        sources += sorted(used.difference(sources))
        for entry in (*entries.values(), *earlier):
            entry.weights = {name: entry.weights.get(name, 0.0) for name in sources}
        return SweepIndex(
            blend=spec.file and redact(spec.file),
            tokenizer=redact(spec.blend.tokenizer),
            store=redact(spec.store),
            target=spec.blend.target,
            unit=spec.blend.unit.value,
            variants=list(entries.values()),
            earlier=earlier,
        )

    def _entry(self, name: str, known: Entry | None) -> Entry:
        variant, published = self.drawn.variants[name], self.published[name]
        blend, manifest = variant.spec.blend, published.manifest
        return Entry(
            name=name,
            output_dir=redact(blend.output_dir),
            version=manifest.version,
            content_id=manifest.content_id,
            seed=seed_of(blend.trainer),
            is_baseline=variant.is_baseline,
            weights=known.weights if known else {source.name: source.weight for source in manifest.sources},
            trainer_arguments=trainer_arguments(manifest, blend, redact(published.folder.url)),
            asked=variant.asked,
            repeat=variant.repeat,
            drawn_with=variant.drawn_with,
        )


def _folder_of(spec: Spec) -> Folder:
    return Folder(spec.blend.output_dir) / SWEEP


def _was_given_its_own_table(spec: Spec) -> bool:
    return bool(spec.sweep and spec.sweep.table == redact(_folder_of(spec).path(WEIGHTS)))


def _known_entries(spec: Spec) -> dict[str, Entry]:
    """List the variants that the folder has had. Without its index, weights.csv still has their weights."""
    folder = _folder_of(spec)
    entries = read_index(folder).entries
    if not entries and folder.size_bytes(WEIGHTS) and not _was_given_its_own_table(spec):
        with contextlib.suppress(BlendFileError):  # it is damaged
            rows = read_shares(read_table(folder.path(WEIGHTS)))
            entries = {name: Entry(name=name, weights=weights) for name, weights in rows.items()}
    return entries


def _weights_table(index: SweepIndex) -> bytes:
    rows = {name: list(entry.weights.values()) for name, entry in index.entries.items()}
    return table_bytes(list(index.variants[0].weights), rows)


def _argument_files(index: SweepIndex) -> Iterator[tuple[str, bytes]]:
    for trainer in index.variants[0].trainer_arguments:
        lines = [entry.trainer_arguments.get(trainer, "\n") for entry in index.variants]
        if all(line.startswith("-") and "\n" not in line for line in lines):
            yield f"arguments/{trainer}.txt", "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")
