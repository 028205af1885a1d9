"""The libraries that turn text into ids. Each takes a batch and returns flat arrays."""

import contextlib
import functools
import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import distributions
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.tokenizer import comparison
from tokenblend.documents.tokenizer.copies import user_cache
from tokenblend.errors import TokenblendError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import read_record
from tokenblend.store.tokenizers import BACKEND, SAVED, Tokenizer

Encoded = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""All ids, and offsets: text i is ids[offsets[i]:offsets[i + 1]]."""


_REFERENCE_BATCH_CHARS = 1 << 18  # `tokenizers` needs about 100 bytes per character

_GIGATOKEN_LIFE_CHARS = 1 << 28  # its memory of words grows by about a byte per character, and has no setting

_loading = threading.RLock()
_log = logging.getLogger("tokenblend")


@dataclass(frozen=True)
class TokenizerFiles:
    """Locates a pinned tokenizer. Equal for equal content, so that a worker loads it once for all stores."""

    key: str
    folder: Folder = field(compare=False)

    @classmethod
    def at(cls, url: str) -> "TokenizerFiles":
        return cls(url.rpartition("/")[2], Folder(url))

    def read(self, name: str) -> bytes:
        """Read a file, and refuse it if it has changed since the tokenizer was pinned."""
        data, recorded = self.folder.read(name), self._checksums.get(name)
        if recorded and checksum(data) != recorded:
            raise TokenblendError(f"{self.folder.path(name)} is damaged. Run again, which repairs it.")
        return data

    @functools.cached_property
    def _checksums(self) -> dict[str, str]:
        tokenizer = read_record(self.folder, MANIFEST, Tokenizer)
        return tokenizer.checksums if tokenizer else {}

    @functools.cached_property
    def backend(self) -> bytes:
        return self.read(BACKEND)


class Engine(Protocol):
    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded: ...


def backend_parts(files: TokenizerFiles) -> dict[str, msgspec.Raw]:
    """Split the backend's JSON into its parts without parsing them: the merges alone take up to a second."""
    return msgspec.json.decode(files.backend, type=dict[str, msgspec.Raw])


def _flatten(rows: Sequence[Any]) -> Encoded:
    arrays = [np.asarray(row, np.uint32) for row in rows]
    return np.concatenate([np.empty(0, np.uint32), *arrays]), np.cumsum([0, *map(len, arrays)], dtype=np.int64)


class Reference:
    def __init__(self, files: TokenizerFiles) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(files.backend)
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

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def character_spans(self, text: str, parse_special_tokens: bool) -> NDArray[np.int64]:
        with self._lock:
            self._tokenizer.encode_special_tokens = not parse_special_tokens
            offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return np.array(offsets, np.int64).reshape(-1, 2)


class Fastokens:
    def __init__(self, files: TokenizerFiles) -> None:
        # It ignores RAYON_NUM_THREADS, and its own threads cost a fifth more CPU. It reads this once, on first use.
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
        import fastokens

        self._files = files
        self._tokenizer = fastokens.Tokenizer.from_json_str(files.backend.decode())

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        # To a split rule's (?i:'s), a long s is an s. fastokens misses that. One character is the faster search.
        if not any("\u017f" in text and "'\u017f" in text for text in texts):
            with contextlib.suppress(ValueError, RuntimeError):  # a byte that the vocabulary lacks, or a regex limit
                ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=not parse_special_tokens)
                return np.frombuffer(ids, np.uint32), np.frombuffer(offsets, np.int64)
        if len(texts) == 1:
            return reference(self._files).encode(texts, parse_special_tokens)
        return _flatten([self.encode([text], parse_special_tokens)[0] for text in texts])


class Gigatoken:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._tokenizers: dict[bool, Any] = {}
        self._seen_chars = 0

    def _tokenizer(self, parse_special_tokens: bool) -> Any:
        """Build the tokenizer for one way of reading special tokens, since gigatoken has no switch for that."""
        import gigatoken

        if parse_special_tokens not in self._tokenizers:
            parts = backend_parts(self._files)
            added = msgspec.json.decode(parts["added_tokens"])
            kept = [token for token in added if parse_special_tokens or not token["special"]]
            built = gigatoken.Tokenizer.from_json(msgspec.json.encode(parts | {"added_tokens": kept}))
            self._tokenizers[parse_special_tokens] = built
        return self._tokenizers[parse_special_tokens]

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        # Not `encode_batch`, which forgets the words it has seen after each call, and imports awkward and pyarrow.
        with _loading:  # it cannot be shared between threads
            if self._seen_chars > _GIGATOKEN_LIFE_CHARS:
                self._tokenizers, self._seen_chars = {}, 0
            self._seen_chars += sum(map(len, texts))
            rows = list(map(self._tokenizer(parse_special_tokens).encode, texts))
        return _flatten(rows)


class Transformers:
    """Runs a tokenizer whose logic is Python code."""

    def __init__(self, files: TokenizerFiles, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
            for file in (files.folder / SAVED).files():
                Folder(scratch).write(file.name, files.read(f"{SAVED}/{file.name}"), durable=False)
            self.tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=trust_remote_code)

    def encode(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special_tokens, "verbose": False}
        return _flatten([self.tokenizer.encode(text, **options) for text in texts])

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


ENGINES: dict[str, Callable[[TokenizerFiles], Engine]] = {
    "fastokens": Fastokens,
    "gigatoken": Gigatoken,
    "tokenizers": Reference,
    "transformers": Transformers,
    "remote_code": functools.partial(Transformers, trust_remote_code=True),
}

PYTHON_ENGINES = ("transformers", "remote_code")
"""They run the tokenizer's own code, of which a tokenizer.json may tell only a part."""

EXACT_BY_DEFINITION = ("tokenizers", *PYTHON_ENGINES)

TESTED_RELEASES = {"fastokens": "0.3.5", "gigatoken": "0.10.0"}
"""Those of constraints.txt. Any other has to pass a comparison with the reference, on each tokenizer."""


class _Verdict(msgspec.Struct, frozen=True):
    fault: str | None


@functools.cache
def _release(name: str) -> str:
    return next((found.version for found in distributions(name=name)), "(not installed)")


def is_untested(name: str) -> bool:
    return name in TESTED_RELEASES and _release(name) != TESTED_RELEASES[name]


def _batches_to_compare(
    name: str, files: TokenizerFiles
) -> Iterator[tuple[TokenizerFiles, Reference, list[str], bool]]:
    parts, right = backend_parts(files), Reference(files)
    added = [token["content"] for token in msgspec.json.decode(parts["added_tokens"])]
    short = [*comparison.PROBES, *comparison.added_token_texts(added), *comparison.mixed_texts(added, 2500)]
    short += comparison.contraction_texts()
    yield files, right, short, True
    yield files, right, short, False
    for texts in comparison.vocabulary_texts(right.decode, msgspec.json.decode(parts["model"])["vocab"].values()):
        yield files, right, texts, False
    characters = comparison.code_points()
    swept = [*comparison.code_point_texts(characters), *comparison.mark_texts(characters)]
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        if name == "fastokens":  # the tokenizer's own split rule, with a vocabulary that hides nothing
            made_up = parts | {"model": comparison.boundary_model(), "added_tokens": []}
            Folder(scratch).write(BACKEND, msgspec.json.encode(made_up), durable=False)
            files = TokenizerFiles.at(scratch)
            right = Reference(files)
        yield files, right, short + swept, False


def _compare(name: str, files: TokenizerFiles) -> _Verdict:
    _log.info("%s %s is untested, so it is compared with `tokenizers` on this tokenizer, once.", name, _release(name))
    build = functools.cache(ENGINES[name])
    for tokenizer, right, texts, parse in _batches_to_compare(name, files):
        right_ids, right_offsets = right.encode(texts, parse)
        try:
            ids, offsets = build(tokenizer).encode(texts, parse)
            if not (np.array_equal(ids, right_ids) and np.array_equal(offsets, right_offsets)):
                return _Verdict("gives other ids than `tokenizers`")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            return _Verdict(f"raises {type(error).__name__}")
    return _Verdict(None)


@functools.cache
def _verdict(name: str, files: TokenizerFiles) -> _Verdict:
    """The per-user cache keeps it, since it is about what this machine has installed."""
    key, verdict = key_of(files.key, name, _release(name), comparison.COMPARISON_VERSION), None
    with user_cache() as cache:
        verdict = cache.memo("engines", key, _Verdict).read()
    if verdict is None:
        verdict = _compare(name, files)
        with user_cache() as cache:
            cache.memo("engines", key, _Verdict).write(verdict)
    return verdict


def why_set_aside(name: str, files: TokenizerFiles) -> str | None:
    """Say why the reference stands in for an engine in this process, if it does. Workers may have other releases."""
    if not is_untested(name) or not (fault := _verdict(name, files).fault):
        return None
    return (
        f"{name} {_release(name)} {fault} on this tokenizer, so the slow engine stands in: about 1 MB/s a core. "
        f"For the fast one: pip install {name}=={TESTED_RELEASES[name]}"
    )


@functools.lru_cache(maxsize=4)
def _engine(name: str, files: TokenizerFiles) -> Engine:
    if reason := why_set_aside(name, files):
        _log.warning("%s", reason)
        return reference(files)
    return ENGINES[name](files)


def load_engine(name: str, files: TokenizerFiles) -> Engine:
    with _loading:  # or every thread of a worker would build its own
        return _engine(name, files)


def decoder_for(name: str, files: TokenizerFiles) -> Callable[[list[int]], str]:
    """Give what turns ids into text again, without the special tokens."""
    engine = load_engine(name if name in PYTHON_ENGINES else "tokenizers", files)
    assert isinstance(engine, Reference | Transformers)
    return engine.decode


def reference(files: TokenizerFiles) -> Reference:
    engine = load_engine("tokenizers", files)
    assert isinstance(engine, Reference)
    return engine
