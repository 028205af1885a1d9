"""The libraries that turn text into ids. Each takes a batch and returns flat arrays."""

import functools
import itertools
import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.store.tokenizers import BACKEND, SAVED

Encoded = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""All ids, and offsets: text i is ids[offsets[i]:offsets[i + 1]]."""

_REFERENCE_BATCH_CHARS = 1 << 18  # `tokenizers` needs about 100 bytes per character
_loading = threading.RLock()


@dataclass(frozen=True)
class TokenizerFiles:
    """Equal when the content is, so that a long-lived worker loads a tokenizer once for all stores."""

    key: str
    folder: Folder = field(compare=False)

    @classmethod
    def at(cls, url: str) -> "TokenizerFiles":
        return cls(url.rpartition("/")[2], Folder(url))

    @functools.cached_property
    def backend(self) -> bytes:
        return self.folder.read(BACKEND)


class Engine(Protocol):
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded: ...


def _flatten(rows: Sequence[Any]) -> Encoded:
    arrays = [np.asarray(row, np.uint32) for row in rows]
    return np.concatenate([np.empty(0, np.uint32), *arrays]), np.cumsum([0, *map(len, arrays)], dtype=np.int64)


class Reference:
    def __init__(self, files: TokenizerFiles) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_buffer(files.backend)
        self._lock = threading.Lock()  # how special tokens are read is state of the tokenizer

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        ends = np.cumsum([len(text) for text in texts]) // _REFERENCE_BATCH_CHARS
        rows = []
        with self._lock:
            self._tokenizer.encode_special_tokens = not parse_special_tokens
            for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1), len(texts)]):
                batch = self._tokenizer.encode_batch_fast(texts[start:stop], add_special_tokens=False)
                rows += [np.array(encoding.ids, np.uint32) for encoding in batch]
        return _flatten(rows)

    def character_spans(self, text: str, parse_special_tokens: bool) -> NDArray[np.int64]:
        with self._lock:
            self._tokenizer.encode_special_tokens = not parse_special_tokens
            offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return np.array(offsets, np.int64).reshape(-1, 2)


class Fastokens:
    def __init__(self, files: TokenizerFiles) -> None:
        import fastokens

        self._files = files
        self._tokenizer = fastokens.Tokenizer.from_json_str(files.backend.decode())

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=not parse_special_tokens)
            return np.frombuffer(ids, np.uint32), np.frombuffer(offsets, np.int64)
        except (ValueError, RuntimeError):  # a byte that the vocabulary lacks, or a regex limit
            if len(texts) == 1:
                return reference(self._files).encode(texts, parse_special_tokens)
            return _flatten([self.encode([text], parse_special_tokens)[0] for text in texts])


class Gigatoken:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._tokenizers: dict[bool, Any] = {}

    def _tokenizer(self, parse_special_tokens: bool) -> Any:
        """It has no switch for special tokens, so there is a second tokenizer that does not know them."""
        import gigatoken

        if parse_special_tokens not in self._tokenizers:
            structure = json.loads(self._files.backend)
            added = [token for token in structure["added_tokens"] if parse_special_tokens or not token["special"]]
            built = gigatoken.Tokenizer.from_json(json.dumps(structure | {"added_tokens": added}))
            self._tokenizers[parse_special_tokens] = built
        return self._tokenizers[parse_special_tokens]

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        import awkward

        with _loading:  # it cannot be shared between threads
            rows = self._tokenizer(parse_special_tokens).encode_batch(texts, parallel=False)
        lengths = awkward.to_numpy(awkward.num(rows))
        return awkward.to_numpy(awkward.flatten(rows)), np.concatenate([[0], np.cumsum(lengths)])


class Transformers:
    """For tokenizers whose logic is Python code."""

    def __init__(self, files: TokenizerFiles, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
            for file in (files.folder / SAVED).files():
                Folder(scratch).write(file.name, (files.folder / SAVED).read(file.name), durable=False)
            self.tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=trust_remote_code)

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special_tokens, "verbose": False}
        return _flatten([self.tokenizer.encode(text, **options) for text in texts])


ENGINES: dict[str, Callable[[TokenizerFiles], Engine]] = {
    "fastokens": Fastokens,
    "gigatoken": Gigatoken,
    "tokenizers": Reference,
    "transformers": Transformers,
    "remote_code": functools.partial(Transformers, trust_remote_code=True),
}
EXACT_BY_DEFINITION = ("tokenizers", "transformers", "remote_code")


@functools.lru_cache(maxsize=4)
def _engine(name: str, files: TokenizerFiles) -> Engine:
    return ENGINES[name](files)


def load_engine(name: str, files: TokenizerFiles) -> Engine:
    with _loading:  # or every thread of a worker would build its own
        return _engine(name, files)


def reference(files: TokenizerFiles) -> Reference:
    engine = load_engine("tokenizers", files)
    assert isinstance(engine, Reference)
    return engine


@functools.lru_cache(maxsize=2)
def token_sizes_bytes(files: TokenizerFiles) -> tuple[NDArray[np.int64], bool]:
    """For a byte-level vocabulary: how many bytes of text each id stands for, and whether text is normalized first."""
    structure = json.loads(files.backend)
    sizes = {id: len(token) for token, id in structure["model"]["vocab"].items()}
    sizes |= {token["id"]: len(token["content"].encode()) for token in structure["added_tokens"]}
    table = np.zeros(max(sizes) + 1, np.int64)
    table[list(sizes)] = list(sizes.values())
    return table, bool(structure["normalizer"])
