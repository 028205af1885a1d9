"""A tokenizer as the store keeps it, so that only its first use pays for importing `transformers`."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import msgspec

from tokenblend.errors import BlendFileError, TokenblendError, TransientError, is_transient
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.sources.files import local_stamp
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import read_record, write_record
from tokenblend.store.tokenizers import Tokenizer, tokenizer_folder_key

PINNING_VERSION = 1


class PinnedTokenizer(msgspec.Struct, frozen=True):
    name: str
    commit: str | None
    folder: str
    tokenizer: Tokenizer


class _Pin(msgspec.Struct):
    commit: str | None
    folder_key: str


def pin_tokenizer(name: str, store: Store, trust_remote_code: bool, force: bool = False) -> PinnedTokenizer:
    memos, last_name = store.memos("tokenizers"), key_of(name, trust_remote_code)
    try:
        commit = None if os.path.isabs(name) else _hub_commit(name)
    except TransientError:
        last = read_record(memos, last_name, _Pin)  # offline: the commit that was used last
        if last is None and not _is_offline():
            raise
        commit = last.commit if last else None
    state = _local_state(name) if os.path.isabs(name) else commit
    libraries = [version(library) for library in ("transformers", "tokenizers", "fastokens", "gigatoken")]
    memo_name = key_of(name, state, trust_remote_code, libraries, PINNING_VERSION)
    pin = None if force or state is None else read_record(memos, memo_name, _Pin)
    tokenizer = pin and _read_intact(store.tokenizer(pin.folder_key))
    if not pin or not tokenizer:
        folder_key, tokenizer = _load_into(store, name, commit, trust_remote_code)
        pin = _Pin(commit, folder_key)
        write_record(memos, memo_name, pin)
    if commit and read_record(memos, last_name, _Pin) != pin:
        write_record(memos, last_name, pin)
    return PinnedTokenizer(name, commit, store.tokenizer(pin.folder_key).url, tokenizer)


def _read_intact(folder: Folder) -> Tokenizer | None:
    tokenizer = read_record(folder, MANIFEST, Tokenizer)
    intact = tokenizer and all(folder.size_bytes(name) == size for name, size in tokenizer.files.items())
    return tokenizer if intact else None


def _local_state(path: str) -> list[tuple[str, str]]:
    if not os.path.exists(path):
        raise BlendFileError(f"`tokenizer`: there is nothing at {path}. Give a Hub id, a folder or a tokenizer.json.")
    folder = Path(path if os.path.isdir(path) else os.path.dirname(path))
    patterns = (
        ["*", "additional_chat_templates/*"] if os.path.isdir(path) else ["*token*", "chat_template*", "config.json"]
    )
    files = {Path(path), *(file for pattern in patterns for file in folder.glob(pattern))}
    return sorted((str(file), local_stamp(file.stat())) for file in files if file.is_file())


def _is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _hub_commit(name: str) -> str | None:
    if _is_offline():
        raise TransientError("HF_HUB_OFFLINE is set.")
    # Not `HfApi.model_info`: importing that is a tenth of a run that has nothing to do.
    from huggingface_hub import constants, utils

    repo, _, revision = name.partition("@")
    url = f"{constants.ENDPOINT}/api/models/{repo}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    try:
        utils.validate_repo_id(repo)
        response = utils.get_session().get(url, headers=utils.build_hf_headers(), timeout=10)
        utils.hf_raise_for_status(response)
        return response.json()["sha"]
    except Exception as error:
        if is_transient(error):
            raise TransientError(f"Cannot reach the Hub for the tokenizer {name}: {error}") from None
        return None  # `transformers` may have it in its cache, and says best why not


def _load_into(store: Store, name: str, commit: str | None, trust_remote_code: bool) -> tuple[str, Tokenizer]:
    """In a child, which takes the memory of `transformers` with it when it ends."""
    repo, _, revision = (name, "", "") if os.path.isabs(name) else name.partition("@")
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        arguments = [repo, commit or revision, str(int(trust_remote_code)), scratch]
        command = [sys.executable, "-P", "-m", "tokenblend.tokenizer.describe", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        made = Folder(scratch)
        tokenizer = read_record(made, MANIFEST, Tokenizer)
        if tokenizer is None:
            reason = (made.read_if_there("error") or done.stderr[-2000:].encode()).decode().strip()
            kind = BlendFileError if done.returncode == 2 else TokenblendError
            raise kind(
                f"`tokenizer`: cannot load {name}: {reason}\nGive a Hub id, a folder or a tokenizer.json. A gated one "
                "needs HF_TOKEN, and one with its own code needs `trust_remote_code: true`."
            )
        folder_key = tokenizer_folder_key(tokenizer)
        for file in [*tokenizer.files, MANIFEST]:
            store.tokenizer(folder_key).write(file, made.read(file))
    return folder_key, tokenizer
