"""Pins a tokenizer into a store, so that only its first use on a machine pays for importing `transformers`."""

import functools
import logging
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import msgspec

from tokenblend.documents.tokenizer.copies import (
    Copy,
    Pin,
    find_intact,
    read_copy,
    read_pin,
    read_pinned,
    user_cache,
    write_copy,
    write_pin,
)
from tokenblend.documents.tokenizer.hub_faults import raise_fault
from tokenblend.errors import BlendFileError, Stopped, TokenblendError, TransientError, is_transient
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import local_stamp
from tokenblend.fs.stopping import raise_if_left
from tokenblend.hashing import checksum, key_of
from tokenblend.sources.hub_client import call_hub, is_unanswered
from tokenblend.store.inputs import TokenizerInputs
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import read_record
from tokenblend.store.tokenizers import SAVED, Tokenizer, tokenizer_content_key

PINNING_VERSION = 3
"""Raise it when the same tokenizer would get another description or engine. No chunk's key depends on it."""
_log = logging.getLogger("tokenblend")


class PinnedTokenizer(msgspec.Struct, frozen=True):
    name: str
    commit: str | None
    folder: str
    tokenizer: Tokenizer


def pin_tokenizer(name: str, store: Store, trust_remote_code: bool, force: bool = False) -> PinnedTokenizer:
    """Find a tokenizer in the store, else in the per-user cache, else load it. `force` always loads it."""
    last_name = key_of(name, trust_remote_code)
    commit = None if os.path.isabs(name) else _commit(name, store, last_name)
    state = _local_state(name) if os.path.isabs(name) else commit
    libraries = [version(library) for library in ("transformers", "tokenizers", "fastokens", "gigatoken")]
    memo_name = key_of(name, state, trust_remote_code, libraries, PINNING_VERSION)
    may_reuse = state is not None and not force
    found = find_intact(store, memo_name) if may_reuse else None
    if found:
        pin, tokenizer = found
    else:
        copy = _read_cached(memo_name) if may_reuse else None
        if copy is None:
            copy = _load(name, commit, trust_remote_code)
            if state is not None:
                with user_cache() as cache:
                    _note_commit(cache, last_name, write_copy(cache, memo_name, copy, commit))
        pin, tokenizer = write_copy(store, memo_name, copy, commit), copy.tokenizer
    _note_commit(store, last_name, pin)
    return PinnedTokenizer(name, commit, store.tokenizer(pin.folder_key).url, tokenizer)


def _read_cached(memo_name: str) -> Copy | None:
    copy = None
    with user_cache() as cache:
        copy = read_copy(cache, memo_name)
    return copy


def _local_state(path: str) -> list[tuple[str, str]]:
    if not os.path.exists(path):
        raise BlendFileError(f"`tokenizer`: there is nothing at {path}. Give a Hub id, a folder or a tokenizer.json.")
    folder = Path(path if os.path.isdir(path) else os.path.dirname(path))
    patterns = (
        ["*", "additional_chat_templates/*"] if os.path.isdir(path) else ["*token*", "chat_template*", "config.json"]
    )
    files = {Path(path), *(file for pattern in patterns for file in folder.glob(pattern))}
    return sorted((str(file), local_stamp(file.stat())) for file in files if file.is_file())


def _commit(name: str, store: Store, last_name: str) -> str | None:
    """Ask the Hub for the tokenizer's commit. Without the Hub, take the one that the store or this user had last."""
    repo, _, revision = name.partition("@")
    if re.fullmatch("[0-9a-f]{40}", revision):  # a commit cannot move, and the Hub's client is slow to import
        return revision
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return _last_commit(store, last_name)
    from huggingface_hub import HfApi

    try:
        return call_hub(
            lambda: HfApi().model_info(repo, revision=revision or None, expand=["sha"], timeout=10).sha,
            gives_up=is_unanswered,
        )
    except Stopped:
        raise
    except Exception as error:
        if not is_transient(error):
            return None  # `transformers` may have it in its cache, and says best why not
        commit = _last_commit(store, last_name)
        if not commit:
            raise TransientError(f"Cannot reach the Hub for the tokenizer {name}: {error}") from error
        _log.warning("Cannot reach the Hub, so the tokenizer %s is used as it was at commit %s.", name, commit)
        return commit


def _last_commit(store: Store, last_name: str) -> str | None:
    last = read_pin(store, last_name)
    if not last:
        with user_cache() as cache:
            last = read_pin(cache, last_name)
    return last.commit if last else None


def _note_commit(store: Store, last_name: str, pin: Pin) -> None:
    if not pin.commit:
        return
    last = read_pin(store, last_name)
    if not last or last.commit != pin.commit:
        write_pin(store, last_name, pin)


def _load(name: str, commit: str | None, trust_remote_code: bool, mends: bool = True) -> Copy:
    """Load a tokenizer in a child process, which takes the memory of `transformers` with it when it ends."""
    children: list[subprocess.Popen[str]] = []
    attempt = functools.partial(_load_once, name, commit, trust_remote_code, mends, children)
    try:
        return attempt() if os.path.isabs(name) else call_hub(attempt)
    finally:
        for child in children:  # still running only if the run was stopped
            child.kill()


def _load_once(
    name: str, commit: str | None, trust_remote_code: bool, mends: bool, children: list[subprocess.Popen[str]]
) -> Copy:
    raise_if_left()
    repo, _, revision = (name, "", "") if os.path.isabs(name) else name.partition("@")
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        arguments = [repo, commit or revision, str(int(trust_remote_code)), str(int(mends)), scratch]
        command = [sys.executable, "-P", "-m", "tokenblend.documents.tokenizer.describe", *arguments]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
        )
        children.append(child)
        stderr = child.communicate()[1]
        raise_fault(scratch, name)
        made = Folder(scratch)
        tokenizer = read_record(made, MANIFEST, Tokenizer)
        if tokenizer is None:
            reason = (made.read_if_there("error") or stderr[-2000:].encode()).decode().strip()
            kind = BlendFileError if child.returncode == 2 else TokenblendError
            if "PermissionError at" in reason or "Read-only file system" in reason:
                raise kind(f"`tokenizer`: cannot download {name}. Set HF_HOME to a writable folder.\n{reason}")
            gated = "" if os.path.isabs(name) else " A gated one needs HF_TOKEN."
            raise kind(
                f"`tokenizer`: cannot load {name}: {reason}\nGive a Hub id, a folder or a tokenizer.json.{gated} One "
                "with its own code needs `trust_remote_code: true`."
            )
        return Copy(tokenizer, {file: made.read(file) for file in tokenizer.files})


def load_saved(folder: str, trust_remote_code: bool) -> Copy | None:
    """Load the files that `save_pretrained` wrote, as they are. None means that they do not load."""
    try:
        return _load(folder, None, trust_remote_code, mends=False)
    except TokenblendError:
        return None


def restore_tokenizer(
    recorded: TokenizerInputs, version: Folder, manifest: Manifest, store: Store, trust_remote_code: bool
) -> PinnedTokenizer | None:
    """Take it from this store or the version's, or else load the version's tokenizer/. None means that none has it."""
    name, commit = manifest.tokenizer.name, manifest.tokenizer.commit
    original = Pin(commit, recorded.folder_key, tokenizer_content_key(recorded.description))
    memo_name, first_store = key_of("restored", original.content_key), Folder(manifest.store)
    if found := find_intact(store, memo_name):
        return PinnedTokenizer(name, commit, store.tokenizer(found[0].folder_key).url, found[1])
    copy = (
        read_pinned(store, original)
        or (read_pinned(Store(first_store), original) if first_store.is_local and not manifest.is_copy else None)
        or _load_published(recorded, version / "tokenizer", trust_remote_code)
    )
    if copy is None:
        return None
    pin = write_copy(store, memo_name, copy, commit)
    return PinnedTokenizer(name, commit, store.tokenizer(pin.folder_key).url, copy.tokenizer)


def _load_published(recorded: TokenizerInputs, folder: Folder, trust_remote_code: bool) -> Copy | None:
    described, saved = recorded.description, {}
    for path, expected in described.checksums.items():
        if path.startswith(f"{SAVED}/"):
            name = path.removeprefix(f"{SAVED}/")
            data = recorded.replaced[name].encode() if name in recorded.replaced else folder.read_if_there(name)
            if data is None or checksum(data) != expected or ".." in name.split("/"):
                return None
            saved[path] = data
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        for path, data in saved.items():
            Folder(scratch).write(path, data, durable=False)
        loaded = load_saved(f"{scratch}/{SAVED}", trust_remote_code)
        if not loaded:
            return None
    # Chunks are keyed by `key`, so it has to be true. For a tokenizer in Python it is the hash of the saved files.
    if loaded.tokenizer.key != described.key and not loaded.tokenizer.engine == described.engine == "transformers":
        return None
    # Saving again may reword the files, and the version's own are to be published.
    made = {path: data for path, data in loaded.contents.items() if not path.startswith(f"{SAVED}/")}
    contents = dict(sorted((made | saved).items()))
    tokenizer = msgspec.structs.replace(
        described,
        engine=loaded.tokenizer.engine,
        files={path: len(data) for path, data in contents.items()},
        checksums={path: checksum(data) for path, data in contents.items()},
    )
    return Copy(tokenizer, contents)
