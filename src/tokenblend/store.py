"""The store's layout. An entry exists once its manifest does."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from tokenblend.errors import TokenblendError
from tokenblend.storage.folder import Folder
from tokenblend.storage.leases import lease, live_leases

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int


def encode_record(record: object) -> bytes:
    return msgspec.json.encode({"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)})


def write_record(folder: Folder, name: str, record: object) -> None:
    folder.write(name, encode_record(record))


def read_record(folder: Folder, name: str, kind: type[T]) -> T | None:
    """None when the record is absent or damaged: either way its work has to be done again."""
    raw = folder.read_if_there(name)
    try:
        if raw is None:
            return None
        if (found := msgspec.json.decode(raw, type=_Versioned).format_version) > FORMAT_VERSION:
            raise TokenblendError(
                f"{folder.path(name)} has format version {found}, and this tokenblend reads up to {FORMAT_VERSION}. "
                "Upgrade tokenblend."
            )
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


@dataclass(frozen=True)
class Store:
    root: Folder

    def chunks(self, recipe_key: str) -> Folder:
        return self.root / f"chunks/{recipe_key[:16]}"

    def tokenizer(self, key: str) -> Folder:
        return self.root / f"tokenizers/{key}"

    def memos(self, kind: str) -> Folder:
        """Shortcuts that may be deleted at any time; losing one costs a read, never a wrong answer."""
        return self.root / f"memos/{kind}"

    @property
    def published(self) -> Folder:
        return self.root / "published"

    @property
    def leases(self) -> Folder:
        return self.root / "leases"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep `gc` from deleting. Both sides write their lease before they look for the other's."""
        with lease(self.leases, "run"):
            while live_leases(self.leases, "gc"):
                time.sleep(0.2)
            yield


def entry_name(step: str, source_label: str, tokenizer_label: str, cap_tokens: int | None, key: str) -> str:
    return f"{step}/{source_label}/{tokenizer_label}/{'full' if cap_tokens is None else f'tokens{cap_tokens}'}-{key}"
