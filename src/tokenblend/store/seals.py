"""Seals a JSON record: its first field is the checksum of the others. White space is not part of it."""

import functools
import logging
import re

import msgspec

from tokenblend.errors import redact
from tokenblend.hashing import checksum

SEAL = "record_checksum"
# Half of the name is enough, so that damage to it does not pass for a record without a seal.
_SEALED = re.compile(rb'\{"(record_.{8}|.{7}checksum)":')


def _seal_of(fields: bytes | memoryview) -> bytes:
    return f'{{"{SEAL}":"{checksum(fields)}",'.encode()


def sealed(compact_json: bytes) -> bytes:
    fields = memoryview(compact_json)[1:]
    return _seal_of(fields) + fields


def seal_holds(raw: bytes) -> bool:
    """Tell whether a record is as it was written. The first release's have no seal, and pass."""
    compact = msgspec.json.format(raw, indent=-1)
    return not _SEALED.match(compact) or compact.startswith(_seal_of(memoryview(compact)[len(_seal_of(b"")) :]))


def log_damage(path: str, raw: bytes) -> None:
    _log_once(path, checksum(raw))


@functools.lru_cache(maxsize=256)
def _log_once(path: str, _content: str) -> None:
    """A run looks a record up several times before it writes it again."""
    logging.getLogger("tokenblend").warning("%s is damaged, so it is not used.", redact(path))
