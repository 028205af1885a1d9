"""The assemble step: describe the blend, and make the files of its version."""

import functools
import json
from collections.abc import Mapping

import msgspec

from tokenblend.documents.tokenizer.copies import read_saved
from tokenblend.errors import explaining, redact
from tokenblend.export.job import ExportedBlend
from tokenblend.export.merge import MergedSource
from tokenblend.export.shares import source_records
from tokenblend.fs.folder import Folder
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.checked import Spec
from tokenblend.steps.export import export
from tokenblend.steps.reuse import check_export, check_merges
from tokenblend.store.exports import Exported
from tokenblend.store.layout import INPUTS, Store
from tokenblend.store.manifest import ExportRecord, Manifest, TokenizerRecord, content_id
from tokenblend.store.records import BenchmarkHit
from tokenblend.store.tokenizers import SAVED
from tokenblend.versions.chat_templates import templates_in_use, with_templates
from tokenblend.versions.inputs import check_locked, record_inputs
from tokenblend.versions.warnings import blend_warnings
from tokenblend.versions.write import Published, write_version


@explaining()
def assemble(
    context: Context,
    blend: ResolvedBlend,
    selected: SelectedBlend,
    merged: Mapping[str, MergedSource],
    exports: Mapping[str, ExportedBlend],
    sibling: Published | None = None,
) -> Published:
    """Write the version, and publish it unless it is a stage. Files that a `sibling` has too are linked."""
    context.raise_if_stopped()
    spec, store = context.spec, context.store
    manifest = _describe(spec, blend, selected, merged, exports)
    contents = {name: text.encode("utf-8", "surrogateescape") for name, text in _texts(spec, manifest, merged).items()}
    saved = Folder(blend.pinned.folder) / SAVED
    tokenizer = original = read_saved(Folder(blend.pinned.folder), blend.pinned.tokenizer)
    templates = templates_in_use(manifest.sources, merged)
    manifest.warnings += templates.warnings
    if templates.by_name and templates.by_name != blend.pinned.tokenizer.chat_templates:
        tokenizer = with_templates(tokenizer, templates.by_name)
    contents |= {f"tokenizer/{name}": data for name, data in tokenizer.items()}
    inputs = record_inputs(spec, blend, merged, dict(original.items() - tokenizer.items()))
    contents[INPUTS], manifest.inputs_key, manifest.content_id = inputs.packed, inputs.key, content_id(manifest)
    manifest.warnings += check_locked(context.locked, manifest, inputs.resolved) if context.locked else []

    def report() -> str:
        from tokenblend.report.page import render_report

        bad = {name: merged[name].tokenized.record.bad for name in spec.sources}
        return render_report(spec, manifest, saved, _hits(spec, merged), bad)

    def export_again(format: str) -> Exported:
        return export(context, blend, merged, format).record

    def check_tokens(takes_exports: bool) -> None:
        check_merges(context, merged.values())
        for format, exported in exports.items():
            if takes_exports and exported.cached:
                check_export(context, exported.record, functools.partial(export_again, format))

    entries = _entries(manifest, merged, store, blend)
    return write_version(context, manifest, contents, entries, report, sibling, check_tokens)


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
    manifest = Manifest(
        version="",
        name=spec.name,
        tokens=sum(record.counts.tokens for record in records),
        target_tokens=spec.blend.target_tokens,
        seed=spec.blend.seed,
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
    )
    manifest.warnings = blend_warnings(spec, blend, merged, manifest)
    return manifest


def _entries(manifest: Manifest, merged: Mapping[str, MergedSource], store: Store, blend: ResolvedBlend) -> list[str]:
    """List what `gc` must keep for the version, and for a rerun with nothing to do."""
    sources = (merged[name] for name in blend.sources if name in merged)
    entries = [name for source in sources for name in (*source.tokenized.entries, source.record.name)]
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

    texts = {
        "data_blend.txt": "".join(
            f"{weight:.12g} {prefix}\n" for weight, prefix in manifest.weighted_prefixes("train")
        ),
        "per_split.json": json.dumps({"train": words("train"), "valid": words("valid"), "test": None}, indent=2) + "\n",
        "config.yaml": spec.as_yaml(manifest.sampling, manifest.after),
    }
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
