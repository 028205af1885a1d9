"""Pins the tokenizer that a version was made with, whatever has become of its folder or its repository."""

import tempfile

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.store.inputs import TokenizerInputs
from tokenblend.store.layout import Store
from tokenblend.store.manifest import Manifest
from tokenblend.store.tokenizers import SAVED, tokenizer_content_key
from tokenblend.tokenizer.copies import Copy, Pin, find_intact, read_pinned, write_copy
from tokenblend.tokenizer.pinning import PinnedTokenizer, load_saved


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
        if (name := path.removeprefix(f"{SAVED}/")) != path:
            data = recorded.replaced[name].encode() if name in recorded.replaced else folder.read_if_there(name)
            if data is None or checksum(data) != expected or ".." in name.split("/"):
                return None
            saved[path] = data
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        for path, data in saved.items():
            Folder(scratch).write(path, data, durable=False)
        if not (loaded := load_saved(f"{scratch}/{SAVED}", trust_remote_code)):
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
