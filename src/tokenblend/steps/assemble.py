"""Writes an immutable version of the blend, then switches the one pointer to it."""

import functools
import json
from collections.abc import Mapping

import msgspec

from tokenblend.errors import explaining, redact
from tokenblend.fs.checksums import all_present, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import Spec
from tokenblend.steps.chat_templates import templates_in_use, with_templates
from tokenblend.steps.context import Context
from tokenblend.steps.export import ExportedBlend
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.publish import publish
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.select import SelectedBlend
from tokenblend.steps.shares import source_records
from tokenblend.steps.warnings import blend_warnings
from tokenblend.store import keys
from tokenblend.store.layout import MANIFEST, Store, registration_name, version_name
from tokenblend.store.manifest import ExportRecord, Manifest, TokenizerRecord
from tokenblend.store.records import BenchmarkHit, Registration, encode_record, read_record, write_record
from tokenblend.store.tokenizers import SAVED
from tokenblend.tokenizer.pinning import PinnedTokenizer


class Published(msgspec.Struct, frozen=True):
    manifest: Manifest
    folder: Folder
    changed: bool
    warnings: list[str]


@explaining()
def assemble(
    context: Context,
    blend: ResolvedBlend,
    selected: SelectedBlend,
    merged: Mapping[str, MergedSource],
    exports: Mapping[str, ExportedBlend],
) -> Published:
    context.raise_if_stopped()
    spec, store, output = context.spec, context.store, Folder(context.spec.blend.output_dir)
    manifest = _describe(spec, blend, selected, merged, exports)
    contents = {name: text.encode("utf-8", "surrogateescape") for name, text in _texts(spec, manifest, merged).items()}
    saved = Folder(blend.pinned.folder) / SAVED
    tokenizer = {one.name: saved.read(one.name) for one in saved.files() if not one.name.startswith(".")}
    templates = templates_in_use(manifest.sources, merged)
    manifest.warnings += templates.warnings
    if templates.by_name and templates.by_name != blend.pinned.tokenizer.chat_templates:
        tokenizer = with_templates(tokenizer, templates.by_name)
    contents |= {f"tokenizer/{name}": data for name, data in tokenizer.items()}
    manifest.files = {name: sum_of_bytes(data) for name, data in contents.items()}
    manifest.version = keys.version_key(manifest)
    folder = output / version_name(manifest.version)
    name = registration_name(output.url, manifest.version)
    registration = Registration(redact(output.url), manifest.version, _entries(manifest, merged, store, blend.pinned))
    register = functools.partial(write_record, store.published, name, registration)
    if read_record(store.published, name, Registration) != registration:
        register()
    existing = None if context.force else read_record(folder, MANIFEST, Manifest)
    if not (existing and all_present(folder, existing.files)):
        _write_version(folder, manifest, contents, store, saved, _hits(spec, merged))
    changed, warnings = publish(context, manifest, register)
    return Published(manifest, folder, changed, manifest.warnings + warnings)


def _describe(
    spec: Spec,
    blend: ResolvedBlend,
    selected: SelectedBlend,
    merged: Mapping[str, MergedSource],
    exports: Mapping[str, ExportedBlend],
) -> Manifest:
    records, pinned = source_records(spec, blend, merged), blend.pinned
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
        exports={name: _export_record(exports[name]) for name in spec.blend.outputs.exports},
        warnings=[],
        files={},
        sampling=blend.rules.sampling,
        duplicates=selected.duplicates,
    )
    manifest.warnings = blend_warnings(spec, blend, merged, manifest)
    return manifest


def _entries(
    manifest: Manifest, merged: Mapping[str, MergedSource], store: Store, pinned: PinnedTokenizer
) -> list[str]:
    """List what `gc` must keep for the version, and for a rerun with nothing to do."""
    entries = [name for source in manifest.sources for name in (*merged[source.name].tokenized.entries, source.merged)]
    entries += [export.entry for export in manifest.exports.values()]
    return [*entries, pinned.folder.removeprefix(f"{store.root.url}/")]


def _hits(spec: Spec, merged: Mapping[str, MergedSource]) -> list[tuple[str, BenchmarkHit]]:
    return [(name, hit) for name in spec.sources for hit in merged[name].tokenized.record.hits]


def _export_record(exported: ExportedBlend) -> ExportRecord:
    counts = exported.record.counts
    efficiency = counts["filled_positions"] / counts["positions"] if "positions" in counts else None
    return ExportRecord(exported.record.name, exported.record.shards, counts, efficiency, exported.sources)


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
        "config.yaml": spec.as_yaml(manifest.sampling),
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


def _write_version(
    folder: Folder,
    manifest: Manifest,
    contents: dict[str, bytes],
    store: Store,
    saved: Folder,
    hits: list[tuple[str, BenchmarkHit]],
) -> None:
    from tokenblend.report.page import render_report

    folder.sweep()
    report = render_report(manifest, store.root, saved, hits).encode("utf-8", "replace")
    manifest.files["report.html"] = sum_of_bytes(report)
    for name, data in (contents | {"report.html": report}).items():
        folder.write(name, data)
    for name, export in manifest.exports.items():
        for shard in export.shards:
            (folder / name).copy_from(store.root / export.entry, shard.name)
            manifest.files[f"{name}/{shard.name}"] = shard.file
    folder.write(MANIFEST, msgspec.json.format(encode_record(manifest), indent=1) + b"\n")
