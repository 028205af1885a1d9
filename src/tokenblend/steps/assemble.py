"""The assemble steps: describe the blend, and make the files of its version."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from tokenblend.documents.tokenizer.copies import read_saved
from tokenblend.errors import redact
from tokenblend.export.formats.megatron import phase_problems
from tokenblend.export.job import ExportedBlend
from tokenblend.export.merge import MergedSource
from tokenblend.export.shares import source_records
from tokenblend.fs.checksums import check_files
from tokenblend.fs.folder import Folder
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.checked import Spec
from tokenblend.steps.step import Step
from tokenblend.store.layout import BESIDE_REPORT, INPUTS, REPORT, STAGES, Store
from tokenblend.store.manifest import (
    ExportRecord,
    Manifest,
    StageRecord,
    TokenizerRecord,
    content_id,
    content_id_of_stages,
    distinct_tokens,
)
from tokenblend.store.records import BenchmarkHit
from tokenblend.store.tokenizers import SAVED
from tokenblend.versions.chat_templates import templates_in_use, with_templates
from tokenblend.versions.inputs import check_locked, record_inputs
from tokenblend.versions.warnings import SURPRISE, Concern, blend_warnings, named_concerns
from tokenblend.versions.write import (
    Published,
    check_exports,
    check_merges,
    check_predictions,
    exported_files,
    write_version,
)


@dataclass(frozen=True)
class Assemble(Step[Published]):
    """Writes the version, and publishes it unless it is a stage."""

    task = "assemble"
    blend: ResolvedBlend
    selected: SelectedBlend
    merged: Mapping[str, MergedSource]
    exports: Mapping[str, ExportedBlend]
    sibling: Published | None
    """Another stage or variant. The files that it has too are linked."""

    def make(self) -> Published:
        context, blend, merged = self.context, self.blend, self.merged
        spec, store = context.spec, context.store
        manifest = _describe(spec, blend, self.selected, merged, self.exports)
        contents = {
            name: text.encode("utf-8", "surrogateescape") for name, text in _texts(spec, manifest, merged).items()
        }
        saved = Folder(blend.pinned.folder) / SAVED
        tokenizer = original = read_saved(Folder(blend.pinned.folder), blend.pinned.tokenizer)
        templates = templates_in_use(manifest.sources, merged)
        concerns = [*blend_warnings(spec, blend, merged, manifest), *map(Concern, templates.warnings)]
        if templates.by_name and templates.by_name != blend.pinned.tokenizer.chat_templates:
            tokenizer = with_templates(tokenizer, templates.by_name)
        if spec.blend.teacher:
            tokenizer = _padding_on_the_right(tokenizer)
        contents |= {f"tokenizer/{name}": data for name, data in tokenizer.items()}
        inputs = record_inputs(context, blend, merged, dict(original.items() - tokenizer.items()))
        contents |= inputs.code
        contents[INPUTS], manifest.inputs_key, manifest.content_id = inputs.packed, inputs.key, content_id(manifest)
        if context.locked:
            concerns += map(Concern, check_locked(context.locked, manifest, inputs.resolved))

        def pages() -> dict[str, bytes]:
            from tokenblend.report.page import render_report

            bad = {name: merged[name].tokenized.record.bad for name in spec.sources}
            near = {name: merged[name].tokenized.record.near_pairs for name in spec.sources}
            scores = [(name, score) for name in spec.sources for score in merged[name].tokenized.record.distributions]
            page = render_report(spec, manifest, concerns, saved, _hits(spec, merged), bad, near, scores)
            return {REPORT: page.encode("utf-8", "replace")}

        entries = _entries(manifest, merged, store, blend)
        return write_version(context, manifest, concerns, contents, entries, pages, self._check_tokens, self.sibling)

    def _check_tokens(self, takes_exports: bool) -> None:
        check_merges(self.context, self.merged.values())
        check_predictions(self.context, self.merged.values())
        if takes_exports:
            check_exports(self.context, self.exports.values())

    def was_cached(self, output: Published) -> bool:
        return not output.changed


@dataclass(frozen=True)
class AssembleStages(Step[Published]):
    """Writes the version that lists a blend's stages, so that all are published at once."""

    task = "publish"
    stages: Mapping[str, Published]
    merged: Sequence[MergedSource]

    def make(self) -> Published:
        spec, manifests = self.context.spec, {name: stage.manifest for name, stage in self.stages.items()}
        manifest = msgspec.structs.replace(
            next(iter(manifests.values())),
            tokens=distinct_tokens(manifests.values()),
            target_tokens=spec.blend.target_tokens,
            target_documents=spec.blend.target_documents,
            sources=[],
            exports={},
            duplicates=[],
            content_id=content_id_of_stages(list(manifests.values())),
            inputs_key=None,
            stage=None,
            stages=[StageRecord(name, stage.version) for name, stage in manifests.items()],
        )
        concerns = named_concerns({f"stage {name}": stage.concerns for name, stage in self.stages.items()})
        concerns += (Concern(text, SURPRISE, "megatron") for text in phase_problems(spec))
        config = spec.as_yaml(manifest.sampling, manifest.after).encode("utf-8", "surrogateescape")

        def pages() -> dict[str, bytes]:
            from tokenblend.report.page import render_stages

            # The report links to stages/NAME, as in the output folder and a copy, so its own folder needs those too.
            linked = {
                f"{STAGES}/{name}/{file}": data
                for name, stage in self.stages.items()
                for file in (REPORT, *BESIDE_REPORT)
                if (data := stage.folder.read_if_there(file)) is not None
            }
            return linked | {REPORT: render_stages(spec, manifest, concerns, manifests).encode("utf-8", "replace")}

        return write_version(self.context, manifest, concerns, {"config.yaml": config}, [], pages, self._check_tokens)

    def _check_tokens(self, takes_exports: bool) -> None:
        check_merges(self.context, self.merged)
        check_predictions(self.context, self.merged)
        for stage in self.stages.values():
            if not stage.changed and stage.folder.is_local:
                check_files(stage.folder, exported_files(stage.manifest), "Run the blend again.")

    def was_cached(self, output: Published) -> bool:
        return not output.changed


def _padding_on_the_right(files: dict[str, bytes]) -> dict[str, bytes]:
    """axolotl pads the teacher's rows on the right whatever the tokenizer does, and Gemma's pads on the left."""
    config = json.loads(files["tokenizer_config.json"]) | {"padding_side": "right"}
    return files | {"tokenizer_config.json": json.dumps(config, indent=2).encode() + b"\n"}


def _describe(
    spec: Spec,
    blend: ResolvedBlend,
    selected: SelectedBlend,
    merged: Mapping[str, MergedSource],
    exports: Mapping[str, ExportedBlend],
) -> Manifest:
    records, pinned = source_records(spec, blend, merged), blend.pinned
    trained_on = {record.name for record in records if record.train}
    pad_id = pinned.tokenizer.pad_id
    return Manifest(
        version="",
        name=spec.name,
        tokens=sum(record.counts.tokens for record in records),
        target_tokens=spec.blend.target_tokens,
        target_documents=spec.blend.target_documents,
        seed=spec.blend.seed,
        trainer_seed=spec.blend.trainer.seed,
        store=redact(spec.store),
        tokenizer=TokenizerRecord(
            pinned.name, pinned.commit, pinned.tokenizer.key, pinned.tokenizer.highest_id + 1, blend.engine
        ),
        sources=records,
        exports={name: _export_record(exported) for name, exported in exports.items()},
        warnings=[],
        files={},
        sampling=blend.rules.sampling,
        duplicates=[one for one in selected.duplicates if {one.source, one.same_as} <= trained_on],
        shared_validation=spec.blend.shares_validation,
        stage=spec.stage,
        after=list(map(redact, blend.rules.after.versions)) if blend.rules.after else [],
        after_content_ids=blend.rules.after.content_ids if blend.rules.after else [],
        ends_in_pad=[
            name
            for name in spec.sources
            if name in trained_on
            and pad_id not in (None, pinned.tokenizer.eod_id)
            and merged[name].tokenized.resolved.recipe.eod_id == pad_id
        ],
        teacher=blend.teacher_record(spec),
    )


def _entries(manifest: Manifest, merged: Mapping[str, MergedSource], store: Store, blend: ResolvedBlend) -> list[str]:
    """List what `gc` must keep for the version, and for a rerun with nothing to do."""
    sources = (merged[name] for name in blend.sources if name in merged)
    entries = [name for source in sources for name in (*source.tokenized.entries, source.record.name)]
    tables = (annotated for source in merged.values() for annotated in source.predictions.values())
    entries += sorted({name for annotated in tables for name in (annotated.name, annotated.cache)})
    entries += [source.gathered.name for source in merged.values() if source.gathered]
    entries += [record.entry for record in manifest.exports.values()]
    return [*entries, *blend.superseded, blend.pinned.folder.removeprefix(f"{store.root.url}/")]


def _hits(spec: Spec, merged: Mapping[str, MergedSource]) -> list[tuple[str, BenchmarkHit]]:
    return [(name, hit) for name in spec.sources for hit in merged[name].tokenized.record.hits]


def _export_record(exported: ExportedBlend) -> ExportRecord:
    counts = exported.record.counts
    efficiency = counts["filled_positions"] / counts["positions"] if "positions" in counts else None
    return ExportRecord(
        exported.record.name, exported.record.shards, counts, efficiency, exported.sources, *exported.eos_and_pad_ids
    )


def _texts(spec: Spec, manifest: Manifest, merged: Mapping[str, MergedSource]) -> dict[str, str]:
    def words(split: str) -> list[str] | None:
        return [
            word for weight, prefix in manifest.weighted_prefixes(split) for word in (f"{weight:.12g}", prefix)
        ] or None

    texts = {}
    if manifest.has_token_output:
        lines = (f"{weight:.12g} {prefix}\n" for weight, prefix in manifest.weighted_prefixes("train"))
        per_split = {"train": words("train"), "valid": words("valid"), "test": None}
        texts = {"data_blend.txt": "".join(lines), "per_split.json": json.dumps(per_split, indent=2) + "\n"}
    texts["config.yaml"] = spec.as_yaml(manifest.sampling, manifest.after)
    bad = [(name, line) for name in spec.sources for line in merged[name].tokenized.record.bad]
    if bad:
        texts["bad_records.jsonl"] = "".join(
            json.dumps({"source": name, **msgspec.to_builtins(line)}) + "\n" for name, line in bad
        )
    if hits := _hits(spec, merged):
        texts["contamination.jsonl"] = "".join(
            json.dumps({"source": name, **msgspec.to_builtins(hit)}) + "\n" for name, hit in hits
        )
    return texts
