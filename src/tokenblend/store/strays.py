"""Finds the files in a version's export folders that a trainer would take for shards, and that are none."""

from pathlib import PurePosixPath

from tokenblend.fs.folder import Folder
from tokenblend.store.manifest import Manifest


def stray_shards(version: Folder, manifest: Manifest) -> list[str]:
    """Trainers find shards by a pattern, so every file counts that ends as one of the export's own does."""

    def strays_of(format: str) -> list[str]:
        own = {name for shard in manifest.exports[format].shards for name in shard.files}
        suffixes = {PurePosixPath(name).suffix for name in own}
        others = [PurePosixPath(file.name) for file in (version / format).files() if file.name not in own]
        return [f"{format}/{path}" for path in others if path.suffix in suffixes and not path.name.startswith(".")]

    return [name for names in version.each(strays_of, manifest.exports) for name in names]


def describe_stray(path: str) -> str:
    return f"{path} is no part of this version, and a trainer would read it as a shard."
