"""Finds a model's files, in a folder or on the Hub, and hashes them. The same files give the same key in both."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from tokenblend.errors import BlendFileError, DataError, TokenblendError, TransientError, is_transient
from tokenblend.fs.local import local_stamp
from tokenblend.fs.overlap import each
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.hashing import key_of
from tokenblend.models.pinned import PinnedModel, model_key
from tokenblend.sources.hub_client import call_hub
from tokenblend.store.layout import Store

_CONFIG, _WEIGHTS, _INDEX, _ADAPTER = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
)
_SMALL_FILES = [_CONFIG, _INDEX, _ADAPTER, "*.py"]
_NOTES_IN_CONFIG = ("transformers_version", "_name_or_path", "use_cache")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_HASHED_AT_ONCE = 8
_BLOCK_BYTES = 16 << 20
_ANNOUNCED_BYTES = 4 << 30
_log = logging.getLogger("tokenblend")


class Weights(msgspec.Struct, frozen=True):
    key: str
    """Of the weights, the config, and the model's own code if that may run."""
    context_tokens: int | None


def folder_stamp(folder: str) -> str:
    files = [file for pattern in (*_SMALL_FILES, "*.safetensors") for file in Path(folder).glob(pattern)]
    return key_of(sorted((file.name, local_stamp(file.stat())) for file in files))


def folder_weights(folder: str, stamp: str, trust_remote_code: bool, store: Store) -> Weights:
    memo = store.memo("models", key_of(folder, stamp, trust_remote_code), Weights)
    return memo.read_or_make(lambda: _hash_folder(folder, trust_remote_code))


def hub_weights(repo: str, commit: str, trust_remote_code: bool, store: Store) -> Weights:
    """Take the Hub's own checksums, so that no weights are downloaded before they are needed."""

    def describe() -> Weights:
        from huggingface_hub import is_offline_mode

        folder = _download(repo, commit, _SMALL_FILES)
        if is_offline_mode():
            if not any(Path(folder).glob("*.safetensors")):
                raise DataError(f"The weights of {repo} are not on this machine. Unset HF_HUB_OFFLINE.")
            return _hash_folder(folder, trust_remote_code)
        listed = _hub_checksums(repo, commit)

        def checksum(name: str) -> str:
            if name not in listed:
                raise _lacks(repo, name)
            return listed[name] or _sha256(Path(_download(repo, commit, [name]), name))

        return _describe(repo, folder, trust_remote_code, checksum, has_one_file=_WEIGHTS in listed)

    return store.memo("models", key_of(repo, commit, trust_remote_code), Weights).read_or_make(describe)


def cached_commit(repo: str, revision: str | None) -> str:
    """Give the commit that the Hub's client has or finds, which may be one that was downloaded without us."""
    return os.path.basename(_download(repo, revision, [_CONFIG]))


@contextlib.contextmanager
def pinned_folder(model: PinnedModel) -> Iterator[str]:
    """In a worker: give a folder to load the model from, and refuse one that does not hold what was pinned."""
    if model.commit:
        folder = _download(model.name, model.commit, _SMALL_FILES)
        if not any(Path(folder).glob("*.safetensors")):
            _log.warning("Downloading %s. That is done once.", model.name)
        has_one_file = Path(_download(model.name, model.commit, [_WEIGHTS]), _WEIGHTS).exists()
        yield _download(model.name, model.commit, _weight_files(folder, has_one_file))
        return
    stamp = folder_stamp(model.name)
    if stamp != model.stamp:  # as on a node that has its own copy
        weights = _hash_folder(model.name, model.trust_remote_code)
        if model_key(weights.key, model.options, model.head, model.vocabulary_size) != model.key:
            raise DataError(
                f"{model.name} has other weights or another config than those that were pinned. Give every machine "
                "the same model at that path. For --locked, restore the one that made the version."
            )
    yield model.name
    if folder_stamp(model.name) != stamp:
        raise DataError(f"{model.name} changed while it was being loaded. Run again once it is complete.")


def _hash_folder(folder: str, trust_remote_code: bool) -> Weights:
    def checksum(name: str) -> str:
        if not Path(folder, name).is_file():
            raise _lacks(folder, name)
        return _sha256(Path(folder, name))

    if sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) > _ANNOUNCED_BYTES:
        _log.warning("Hashing the weights in %s. That is done once.", folder)
    return _describe(folder, folder, trust_remote_code, checksum, has_one_file=Path(folder, _WEIGHTS).exists())


def _describe(
    name: str, folder: str, trust_remote_code: bool, checksum: Callable[[str], str], has_one_file: bool
) -> Weights:
    if Path(folder, _ADAPTER).exists():  # `transformers` would load a base model that is not pinned
        raise BlendFileError(f"{name} is an adapter. Merge it with PEFT's `merge_and_unload()`, and save the result.")
    config = _read_json(name, folder, _CONFIG)
    files = _weight_files(folder, has_one_file)
    code = {
        file.name: _sha256(file) for file in Path(folder).glob("*.py") if trust_remote_code and "auto_map" in config
    }
    settings = {key: value for key, value in config.items() if key not in _NOTES_IN_CONFIG}
    return Weights(key_of(each(checksum, files, _HASHED_AT_ONCE), settings, code), _context_tokens(config))


def _weight_files(folder: str, has_one_file: bool) -> list[str]:
    """Name the files that `transformers` loads. A repository may have the same weights in other files too."""
    if chosen := _read_json(folder, folder, _CONFIG).get("transformers_weights"):
        raise BlendFileError(f"{folder}/{_CONFIG} names its own weights, {chosen}. Save it with `save_pretrained`.")
    if has_one_file or not Path(folder, _INDEX).exists():
        return [_WEIGHTS]
    files = sorted(set(_read_json(folder, folder, _INDEX).get("weight_map", {}).values()))
    if not files or not all(re.fullmatch(r"[^/]+\.safetensors", str(file)) for file in files):
        raise BlendFileError(f"{folder}/{_INDEX} must list safetensors files that lie beside it.")
    return files


def _context_tokens(config: Mapping[str, Any]) -> int | None:
    config = config.get("text_config") or config
    length = next((config[key] for key in _LENGTH_KEYS if isinstance(config.get(key), int) and config[key] > 0), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn":  # as Qwen's users turn it on
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope.get("factor", 1)))
    return length


def _read_json(name: str, folder: str, file: str) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(Path(folder, file).read_bytes()), dict[str, Any])
    except FileNotFoundError:
        raise BlendFileError(f"{name} has no {file}. Give a Hub id, or a folder from `save_pretrained`.") from None
    except ValueError as error:
        raise BlendFileError(f"Cannot read {file} of {name}: {error}") from None


def _lacks(name: str, file: str) -> BlendFileError:
    return BlendFileError(
        f"{name} has no {file}. Only safetensors are loaded, since a pickle can run code. If you trust its other "
        "weights, load it with `transformers`, and name the folder that `save_pretrained` writes."
    )


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            raise_if_stopping()
            digest.update(block)
    return digest.hexdigest()


def _hub_checksums(repo: str, commit: str) -> dict[str, str | None]:
    """List a commit. The Hub has a SHA-256 only of large files, and hides that from those without access."""
    from huggingface_hub import HfApi

    with _naming_faults(repo):
        files = call_hub(lambda: list(HfApi().list_repo_tree(repo, revision=commit)))
    large = {file.path: getattr(file, "lfs", None) for file in files}
    return {name: lfs.sha256 if lfs and "*" not in lfs.sha256 else None for name, lfs in large.items()}


def _download(repo: str, revision: str | None, patterns: list[str]) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    with _naming_faults(repo):
        return call_hub(lambda: snapshot_download(repo, revision=revision, allow_patterns=patterns))


@contextlib.contextmanager
def _naming_faults(repo: str) -> Iterator[None]:
    try:
        yield
    except TokenblendError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        kind = TransientError if is_transient(error) else DataError
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise kind(f"Cannot get {repo} from the Hub: {reason}. A gated or private model needs HF_TOKEN.") from None
