"""`after`: the documents of the versions that it names, and of those that they came after in turn."""

import itertools
import json
from dataclasses import dataclass

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.filters.listed import Listed, joined, save_if_any
from tokenblend.selection.filters.used import Recorded, Used
from tokenblend.spec.checked import Spec
from tokenblend.store.layout import CURRENT, STAGES, Store, version_in, version_name
from tokenblend.store.manifest import Manifest, SourceRecord, open_stages, open_version
from tokenblend.store.origins import prompts_of, read_origins

_Version = tuple[Folder, Manifest]


@dataclass(frozen=True)
class After:
    versions: list[str]
    """The folder of each version that was named."""
    content_ids: list[str | None]
    """By which they are known after a move."""
    manifests: list[Manifest]
    trained: Used
    trained_or_held_out: Used


class AlreadyUsed(Filter, frozen=True):
    """Stands for two filters, since validation may hold what the earlier blends held out, and training may not."""

    reason = "already_used"
    after: After

    def key(self) -> str:
        return key_of(self.reason, self.version, self.after.trained_or_held_out.keys)

    def for_validation(self, has_prompts: bool) -> Filter:
        return _used_list(self.after.trained, "train" if has_prompts else None)

    def for_training(self, has_prompts: bool) -> Filter:
        return _used_list(self.after.trained_or_held_out, "valid" if has_prompts else None)


class _UsedList(Listed, frozen=True):
    reason = AlreadyUsed.reason


def _used_list(used: Used, prompts_split: str | None) -> Filter:
    """List the documents, and the prompts of those in one split."""
    splits = (recorded for group in used.groups for recorded in group if recorded.split == prompts_split)
    prompts = joined(block for split in splits for block in prompts_of(split.store, split.origins, split.split))
    return _UsedList(*used.saved(), save_if_any(prompts, used.store))


def resolve_after(spec: Spec, store: Store) -> After | None:
    if not spec.blend.after:
        return None
    named = [_open(url, spec.blend.output_dir) for url in spec.blend.after]
    manifests = _with_earlier(named)
    splits = {
        split: [
            _documents(manifest, source, split)
            for manifest in manifests
            for source in manifest.sources
            if (source.train if split == "train" else source.valid)
        ]
        for split in ("train", "valid")
    }
    trained, both = Used(store, [splits["train"]]), Used(store, [splits["train"] + splits["valid"]])
    content_ids = [manifest.content_id for _, manifest in named]
    return After([folder.url for folder, _ in named], content_ids, manifests, trained, both)


def _with_earlier(named: list[_Version]) -> list[Manifest]:
    """List the versions that hold tokens: the named ones or their stages, and all that they came after."""
    found: dict[str, Manifest] = {}
    known, lost = list(named), []
    for folder, whole in known:  # which grows meanwhile
        if whole.version in found:
            continue
        found |= {stage.version: stage for _, stage in open_stages(folder, whole).values()} | {whole.version: whole}
        for url, content_id in itertools.zip_longest(whole.after, whole.after_content_ids):
            earlier = _find(url, content_id, known)
            if earlier:
                known.append(earlier)
            else:
                lost.append((whole, url, content_id))
    contents = {manifest.content_id for manifest in found.values()} - {None}
    for later, url, content_id in lost:
        if version_in(url) not in found and content_id not in contents:
            names = ", ".join(json.dumps(redact(folder.url), ensure_ascii=False) for folder, _ in named)
            raise BlendFileError(
                f"`after`: {later.name} came after {redact(url)}, which is no longer there, so its documents would be "
                f"trained on again. Add the place where it is now: `after: [{names}, NEW_PLACE]`. If it was deleted, "
                "make it again from its blend file, and name that."
            )
    return [manifest for manifest in found.values() if not manifest.stages]


def _find(url: str, content_id: str | None, known: list[_Version]) -> _Version | None:
    """Open an earlier version where it was, or in a known output folder, which may have a newer one by now."""
    places = [url]
    version = version_in(url)
    if version:
        places += [f"{folder.url.rpartition('/')[0]}/{version}" for folder, _ in known if version_in(folder.url)]
    for place in places:
        try:
            folder, manifest = open_version(place)
        except DamagedFile:
            raise
        except DataError:
            continue
        if content_id in (None, manifest.content_id):  # a copy's folder may hold another version by now
            return folder, manifest
    return None


def _open(url: str, output_dir: str) -> _Version:
    if url in (output_dir, f"{output_dir}/{CURRENT}") or url.startswith(f"{output_dir}/{STAGES}/"):
        raise BlendFileError(
            f"`after` names this blend's own output folder, {redact(url)}, so each run would give other data. "
            "Give this blend another `output_dir`."
        )
    try:
        folder, manifest = open_version(url)
    except DataError as error:
        raise BlendFileError(f"`after`: {error}") from None
    if url.endswith(f"/{CURRENT}"):
        parent, name = Folder(url.rpartition("/")[0]), version_name(manifest.version)
        if parent.pointer(CURRENT) == name:
            folder = parent / name
    return folder, manifest


def _documents(manifest: Manifest, source: SourceRecord, split: str) -> Recorded:
    store = Folder(manifest.store)
    if not source.origins:
        raise BlendFileError(f"`after`: {manifest.name} records no document ids. Run its blend again, which does.")
    origins = read_origins(store, source.origins)
    if origins:
        return Recorded(store, origins, split)
    raise BlendFileError(
        f"`after`: the document ids of {source.name} in {manifest.name} are missing from "
        f"{redact(store.path(source.origins))}, or damaged. Restore that store, or "
        "make the version again with `tokenblend run --locked`."
    )
