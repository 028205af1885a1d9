"""A tokenizer as the store keeps it."""

import msgspec

from tokenblend.hashing import key_of
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import read_record

BACKEND = "backend.json"
SAVED = "saved"


class Tokenizer(msgspec.Struct, frozen=True):
    key: str
    """A hash of everything that decides the ids of a text, in a form that library upgrades leave alone."""
    vocabulary_key: str
    added_tokens: dict[str, int]
    highest_id: int
    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    """What the tokenizer itself puts around a text."""
    special_tokens: dict[str, str]
    pad_id: int | None
    eod_id: int | None
    chat_templates: dict[str, str]
    engine: str
    """The fastest engine that is exact for it."""
    files: dict[str, int]
    """The size of each file in its folder."""
    checksums: dict[str, str] = {}
    """The checksum of each of those files. The first release recorded none."""


def tokenizer_folder_key(tokenizer: Tokenizer) -> str:
    """Name a tokenizer's folder. If that folder holds other saved files, `tokenizer_content_key` names it instead."""
    return key_of(
        {
            "key": tokenizer.key,
            "vocabulary_key": tokenizer.vocabulary_key,
            "added_tokens": tokenizer.added_tokens,
            "highest_id": tokenizer.highest_id,
            "prefix_ids": tokenizer.prefix_ids,
            "suffix_ids": tokenizer.suffix_ids,
            "special_tokens": tokenizer.special_tokens,
            "pad_id": tokenizer.pad_id,
            "eod_id": tokenizer.eod_id,
            "chat_templates": tokenizer.chat_templates,
            "engine": tokenizer.engine,
            "files": tokenizer.files,
        }
    )


def tokenizer_content_key(tokenizer: Tokenizer) -> str:
    """Hash the description and every byte of the files."""
    return key_of(tokenizer_folder_key(tokenizer), tokenizer.checksums)


def stored_tokenizers(store: Store, key: str) -> dict[str, Tokenizer]:
    """Find the tokenizers that give the ids of `key`, by their folders' names. Their special tokens may differ."""
    found = {}
    for file in (store.root / "tokenizers").files():
        folder, _, name = file.name.partition("/")
        tokenizer = read_record(store.tokenizer(folder), MANIFEST, Tokenizer) if name == MANIFEST else None
        if tokenizer and tokenizer.key == key:
            found[folder] = tokenizer
    return found
