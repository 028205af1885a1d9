"""Lists the files that a version needs from its store, and tells whether they are within reach."""

import os

from tokenblend.errors import redact
from tokenblend.fs.checksums import FileSum, sum_of_bytes
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import Manifest
from tokenblend.store.origins import Origins, open_origins, origin_files
from tokenblend.store.records import Tokenized, read_record
from tokenblend.store.tokenizers import BACKEND, stored_tokenizers
from tokenblend.wording import some_of


def token_files(manifest: Manifest) -> dict[str, FileSum]:
    return {
        f"{source.merged}/{name}": file
        for source in manifest.sources
        for part in source.train + source.valid
        for name, file in part.files.items()
    }


def annotation_entries(manifest: Manifest) -> list[str]:
    return list(dict.fromkeys(split.entry for source in manifest.sources for split in source.predictions.values()))


def all_origins(manifest: Manifest) -> list[Origins]:
    names = dict.fromkeys(source.origins for source in manifest.sources if source.origins)
    return [open_origins(Folder(manifest.store), name) for name in names]


def tracing_files(manifest: Manifest, warnings: list[str]) -> dict[str, FileSum]:
    """List the origins, and the records from which `trace` arranges an export again."""
    store, files = Folder(manifest.store), dict[str, FileSum]()
    if untraced := [source.name for source in manifest.sources if not source.origins]:
        warnings.append(
            f"`trace` will not work on {some_of(untraced)}: the release that made this version recorded no origins. "
            "Run the blend again, and copy the new version."
        )
    records = []
    for origins in all_origins(manifest):
        records.append(f"{origins.name}/{MANIFEST}")
        files |= origin_files(origins)
    if manifest.exports:
        tokenizers = stored_tokenizers(Store(store), manifest.tokenizer.key)
        entries = [one.tokenized for one in manifest.sources if read_record(store / one.tokenized, MANIFEST, Tokenized)]
        if not tokenizers or len(entries) < len(manifest.sources):
            warnings.append("`trace --export` may not work: the store lacks records of how the exports were made.")
        records += [f"{entry}/{MANIFEST}" for entry in entries]
        for key, tokenizer in tokenizers.items():
            records.append(f"tokenizers/{key}/{MANIFEST}")
            if BACKEND in tokenizer.checksums:
                files[f"tokenizers/{key}/{BACKEND}"] = FileSum(
                    [(tokenizer.files[BACKEND], tokenizer.checksums[BACKEND])]
                )
            elif BACKEND in tokenizer.files:
                records.append(f"tokenizers/{key}/{BACKEND}")
    return files | {name: sum_of_bytes(store.read(name)) for name in records}  # each was checked as it was read


def store_problem(manifest: Manifest) -> str | None:
    """Say so if none of a version's tokens are there, as on another machine."""
    store = Folder(manifest.store)
    if not (files := token_files(manifest)) or any(store.size_bytes(name) is not None for name in files):
        return None
    if manifest.is_copy:
        return f"The tokens are missing from {redact(manifest.store)}."
    return (
        f"The tokens lie outside this folder, and are missing from the store {redact(manifest.store)}. If the store "
        "has moved, run the blend again. To hand a blend over with its tokens, use `tokenblend copy`."
    )


def lies_within(path: str, folder: str) -> bool:
    path, folder = (os.path.realpath(one) if is_local(one) else one for one in (path, folder))
    return f"{path}/".startswith(f"{folder}/")
