"""The assemble step: write an immutable version of the blend, then switch the one pointer to it."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from tokenblend.errors import redact
from tokenblend.formats.trainer_checks import loading_problems
from tokenblend.fs.checksums import all_present, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import exclusive_lease
from tokenblend.hashing import key_of
from tokenblend.spec.loading import Spec
from tokenblend.steps.state import SourceState
from tokenblend.store.layout import CURRENT, MANIFEST, TOP_LEVEL, Store, registration_name
from tokenblend.store.manifest import ExportRecord, Manifest, SourceRecord, TokenizerRecord, read_current
from tokenblend.store.records import Exported, Registration, encode_record, read_record, write_record
from tokenblend.store.tokenizers import SAVED
from tokenblend.tokenizer.pinning import PinnedTokenizer
from tokenblend.wording import counted

_NOTABLE_EPOCHS = 1.05
_NOTABLE_OVERSHOOT = 1.05
_NOTABLE_LOSS = 0.2


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    folder: Folder
    changed: bool
    warnings: list[str]
    """Those that compare it with the version before, and so are not in its manifest."""


def assemble(
    spec: Spec,
    store: Store,
    pinned: PinnedTokenizer,
    states: dict[str, SourceState],
    records: list[SourceRecord],
    exports: dict[str, Exported],
    force: bool,
) -> Published:
    manifest = _describe(spec, pinned, states, records, exports)
    texts = _texts(spec, manifest, states)
    manifest.version = key_of(msgspec.to_builtins(manifest), texts)[:20]
    output = Folder(spec.blend.output_dir)
    folder = output / f"versions/{manifest.version}"
    entries = [name for record in records for name in (record.tokenized, record.merged)]
    entries += [*(export.name for export in exports.values()), pinned.folder.removeprefix(f"{store.root.url}/")]
    registration = Registration(redact(output.url), manifest.version, entries)
    if (
        read_record(store.published, name := registration_name(output.url, manifest.version), Registration)
        != registration
    ):
        write_record(store.published, name, registration)
    existing = None if force else read_record(folder, MANIFEST, Manifest)
    if existing and all_present(folder, existing.files):
        manifest = existing
    else:
        _write_version(folder, manifest, texts, store, pinned)
    with exclusive_lease(output / ".locks", "publish"):
        before = read_current(output)
        warnings = list(_moved_validation(before[1], manifest)) if before else []
        warnings += [] if output.pointer(CURRENT) else _set_aside(output, keep=spec.file)
        changed = not before or before[1].version != manifest.version
        if changed:
            write_record(store.published, name, registration)  # again: `gc` takes its time for when it became current
            output.point(CURRENT, f"versions/{manifest.version}")
        _copy_top_level(output, folder, keep=spec.file)
    return Published(manifest, folder, changed, warnings)


def _describe(
    spec: Spec,
    pinned: PinnedTokenizer,
    states: dict[str, SourceState],
    records: list[SourceRecord],
    exports: dict[str, Exported],
) -> Manifest:
    blend, tokenizer = spec.blend, pinned.tokenizer
    eod_ids = {name: state.resolved.recipe.eod_id for name, state in states.items() if state.resolved}
    manifest = Manifest(
        version="",
        name=spec.name,
        tokens=sum(record.counts.tokens for record in records),
        target_tokens=blend.target_tokens,
        seed=blend.seed,
        store=redact(spec.store),
        tokenizer=TokenizerRecord(pinned.name, pinned.commit, tokenizer.key, tokenizer.highest_id + 1),
        sources=records,
        exports={name: _export_record(exports[name]) for name in blend.outputs.exports},
        warnings=[warning for record in records for warning in _source_warnings(record)],
        files={},
    )
    by_pad = [name for name, id in eod_ids.items() if id is not None and id == tokenizer.pad_id != tokenizer.eod_id]
    manifest.warnings += loading_problems(manifest, blend, by_pad)
    return manifest


def _export_record(exported: Exported) -> ExportRecord:
    counts = exported.counts
    efficiency = counts["filled_positions"] / counts["positions"] if "positions" in counts else None
    return ExportRecord(exported.name, exported.shards, counts, efficiency)


def _source_warnings(source: SourceRecord) -> Iterator[str]:
    counts = source.counts
    if source.epochs > _NOTABLE_EPOCHS:
        why = "its cap is" if source.cap else "by the time every source has been seen once, its weight draws"
        yield (
            f"{source.name} has {counts.tokens:,} tokens and {why} {source.drawn_tokens:,}, so it repeats: "
            f"{source.epochs:.2f} epochs."
        )
    if source.cap and counts.tokens > _NOTABLE_OVERSHOOT * source.cap:
        yield (
            f"{source.name} has {counts.tokens:,} tokens for a cap of {source.cap:,}, because its last document is "
            "kept whole."
        )
    if bad := counts.dropped.get("bad"):
        yield f"{source.name}: skipped {counted(bad, 'bad record')}; see bad_records.jsonl."
    lost = {reason: count for reason, count in counts.dropped.items() if reason != "bad"}
    if sum(lost.values()) > _NOTABLE_LOSS * counts.records:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in lost.items())
        suspect = "`max_document_tokens`" if counts.truncated or "too_long" in lost else "its fields and roles"
        yield f"{source.name} dropped much of its {counts.records:,} records: {reasons}. Check {suspect}."
    if source.validation_rule and not source.valid:
        yield f"{source.name} has no validation document. Raise `validation`, or ask for a number of `documents`."


def _moved_validation(before: Manifest, now: Manifest) -> Iterator[str]:
    earlier = {source.name: source for source in before.sources}
    for source in now.sources:
        old, rule = earlier.get(source.name), source.validation_rule
        if not (old and old.validation_rule and rule and len(rule) > 1 and old.valid_key != source.valid_key):
            continue
        if (old.validation_rule | {"seed": now.seed}, old.options_key) == (rule, source.options_key):
            cause = "input" if before.seed == now.seed else "seed"
            yield (
                f"The {cause} of {source.name} changed, and with it the validation set: losses are not comparable with "
                "the last version's, whose validation text may now be trained on. A validation `fraction` avoids that."
            )


def _texts(spec: Spec, manifest: Manifest, states: dict[str, SourceState]) -> dict[str, str]:
    def words(split: str) -> list[str] | None:
        return [
            word for weight, prefix in manifest.weighted_prefixes(split) for word in (f"{weight:.12g}", prefix)
        ] or None

    texts = {
        "data_blend.txt": "".join(
            f"{weight:.12g} {prefix}\n" for weight, prefix in manifest.weighted_prefixes("train")
        ),
        "per_split.json": json.dumps({"train": words("train"), "valid": words("valid"), "test": None}, indent=2) + "\n",
        "config.yaml": spec.as_yaml(),
    }
    bad = [(name, line) for name, state in states.items() if state.tokenized for line in state.tokenized.bad]
    if bad:
        texts["bad_records.jsonl"] = "".join(
            json.dumps({"source": name, **msgspec.to_builtins(line)}) + "\n" for name, line in bad
        )
    return texts


def _write_version(
    folder: Folder, manifest: Manifest, texts: dict[str, str], store: Store, pinned: PinnedTokenizer
) -> None:
    from tokenblend.report.page import render_report

    folder.sweep()
    saved = Folder(pinned.folder) / SAVED
    contents = {name: text.encode("utf-8", "surrogateescape") for name, text in texts.items()}
    contents |= {
        f"tokenizer/{file.name}": saved.read(file.name) for file in saved.files() if not file.name.startswith(".")
    }
    contents["report.html"] = render_report(manifest, store.root, saved).encode("utf-8", "replace")
    for name, data in contents.items():
        folder.write(name, data)
        manifest.files[name] = sum_of_bytes(data)
    for name, export in manifest.exports.items():
        for shard in export.shards:
            (folder / name).copy_from(store.root / export.entry, shard.name)
            manifest.files[f"{name}/{shard.name}"] = shard.file
    folder.write(MANIFEST, msgspec.json.format(encode_record(manifest), indent=1) + b"\n")


def _top_level_names(output: Folder, keep: str | None) -> Iterator[str]:
    """`keep` is the user's own blend file, which may well be output_dir/config.yaml."""
    for name in TOP_LEVEL:
        with contextlib.suppress(OSError):
            if keep and os.path.samefile(keep, output.path(name)):
                continue
        yield name


def _set_aside(output: Folder, keep: str | None) -> list[str]:
    """Before a folder's first version, files with our names are someone else's."""
    found = {name: data for name in _top_level_names(output, keep) if (data := output.read_if_there(name)) is not None}
    for name, data in found.items():
        output.write(f"{name}.before-tokenblend", data)
    return [f"The output folder had a {name} already. It is kept as {name}.before-tokenblend." for name in found]


def _copy_top_level(output: Folder, version: Folder, keep: str | None) -> None:
    for name in _top_level_names(output, keep):
        data = version.read_if_there(name)
        if data is None:
            output.delete(name)
        elif output.read_if_there(name) != data:
            output.write(name, data)
