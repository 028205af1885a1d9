"""Opening the versions that `after` names, and those that they came after in turn."""

from dataclasses import dataclass, field

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.selection.used import Recorded, Used
from tokenblend.spec.checked import Spec
from tokenblend.store.layout import CURRENT, STAGES, Store, version_name
from tokenblend.store.manifest import Manifest, SourceRecord, open_stages, open_version
from tokenblend.store.origins import read_origins


@dataclass(frozen=True)
class After:
    versions: list[str]
    """The folder of each version that was named."""
    manifests: list[Manifest]
    trained: Used
    trained_or_held_out: Used
    warnings: list[str] = field(default_factory=list)


def resolve_after(spec: Spec, store: Store) -> After | None:
    if not spec.blend.after:
        return None
    named = [_open(url, spec.blend.output_dir) for url in spec.blend.after]
    manifests: dict[str, Manifest] = {}
    waiting, warnings = list(named), []
    while waiting:
        for _, manifest in open_stages(*waiting.pop(0)).values():
            for url in () if manifest.version in manifests else manifest.after:
                try:
                    waiting.append(open_version(url))
                except DamagedFile:
                    raise
                except DataError:
                    warnings.append(
                        f"`after`: {manifest.name} came after {redact(url)}, which is gone, so its documents may "
                        "be trained on again. If it has moved, add it to `after`."
                    )
            manifests[manifest.version] = manifest
    splits = {
        split: [
            _documents(manifest, source, split)
            for manifest in manifests.values()
            for source in manifest.sources
            if (source.train if split == "train" else source.valid)
        ]
        for split in ("train", "valid")
    }
    trained, both = Used(store, [splits["train"]]), Used(store, [splits["train"] + splits["valid"]])
    return After([folder.url for folder, _ in named], list(manifests.values()), trained, both, warnings)


def _open(url: str, output_dir: str) -> tuple[Folder, Manifest]:
    if url in (output_dir, f"{output_dir}/{CURRENT}") or url.startswith(f"{output_dir}/{STAGES}/"):
        raise BlendFileError(
            f"`after` names this blend's own output folder, {redact(url)}, so each run would give other data. "
            "Give this blend another `output_dir`."
        )
    try:
        folder, manifest = open_version(url)
    except DataError as error:
        raise BlendFileError(f"`after`: {error}") from None
    if url.endswith(f"/{CURRENT}") and (target := Folder(parent := url.rpartition("/")[0]).pointer(CURRENT)):
        folder = Folder(parent) / target if target == version_name(manifest.version) else folder
    return folder, manifest


def _documents(manifest: Manifest, source: SourceRecord, split: str) -> Recorded:
    store = Folder(manifest.store)
    if not source.origins:
        raise BlendFileError(f"`after`: {manifest.name} records no document ids. Run its blend again, which does.")
    if origins := read_origins(store, source.origins):
        return Recorded(store, origins, split)
    raise BlendFileError(
        f"`after`: the document ids of {source.name} in {manifest.name} are missing from "
        f"{redact(store.path(source.origins))}, or damaged. Restore that store, or "
        "make the version again with `tokenblend run --locked`."
    )
