"""Counts and decodes the documents of a published blend, a Megatron prefix or an exported file."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from posixpath import dirname
from typing import IO

import numpy as np

from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.errors import DataError, redact
from tokenblend.export.formats.format import format_class, format_of, is_shard_name
from tokenblend.export.formats.records import count_records, read_records
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import Decode, Decoded, Stretch, as_numbers, decode_document, load_decoder
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.spec.outputs import Outputs
from tokenblend.store.copies import is_copy
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, Store
from tokenblend.store.manifest import Manifest, open_stages, open_version
from tokenblend.store.prefixes import Document, Prefix, label_of
from tokenblend.store.records import Distribution, Tokenized, read_record
from tokenblend.store.tokenizers import SAVED

_SHOWN_TOKENS, _SHOWN_CHARS = 256, 2000


@dataclass(frozen=True)
class Inspected:
    name: str
    format: str
    tokens: int | None
    documents: int | None
    """These two are None where the format does not record them."""
    samples: list[Decoded]
    teacher_loss: float | None = None
    teacher_kept_mass: float | None = None
    """These two are of the whole split, and come with its first part."""
    scores: Sequence[Distribution] = ()
    """Those of a source come with its first part."""


def inspect(url: str, samples: int, tokenizer: str | None) -> list[Inspected]:
    parent, _, name = url.rpartition("/")
    folder, stem = Folder(parent), re.sub(r"\.(bin|idx)$", "", name)
    if folder.size_bytes(f"{stem}.idx") is not None:
        return [_prefix(name, Prefix(folder.path(stem)), samples, _decoder(tokenizer, folder))]
    if _holds_a_version(Folder(url)) or (parent.endswith(f"/{STAGES}") and _holds_a_version(Folder(dirname(parent)))):
        return list(_blend(url, samples, tokenizer))
    if files := Folder(url).files():
        decode = _decoder(tokenizer, Folder(url))
        shards = [file.name for file in files if is_shard_name(file.name)]
        if shards:
            return [_inspect_file(Folder(url), name, samples if name == shards[0] else 0, decode) for name in shards]
    elif (is_shard_name(name) or name.endswith(".pq")) and folder.size_bytes(name) is not None:
        return [_inspect_file(folder, name, samples, _decoder(tokenizer, folder))]
    raise DataError(f"{redact(url)} is not a blend file, an output folder, a Megatron prefix or an exported file.")


def _holds_a_version(folder: Folder) -> bool:
    return bool(folder.pointer(CURRENT)) or folder.size_bytes(MANIFEST) is not None or is_copy(folder)


def _decoder(tokenizer: str | None, folder: Folder) -> Decode:
    """Load the tokenizer asked for, or else that of the version that the file lies in."""
    if tokenizer:
        with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
            return load_decoder(Folder(pin_tokenizer(tokenizer, Store(Folder(scratch)), False).folder) / SAVED)
    export_url = re.sub(rf"/({'|'.join(Outputs.export_names())})/(train|valid)$", r"/\1", folder.url)
    beside = Folder(export_url.rpartition("/")[0]) / "tokenizer"
    return load_decoder(beside) if beside.size_bytes("tokenizer.json") else as_numbers


def _blend(url: str, samples: int, tokenizer: str | None) -> Iterator[Inspected]:
    for stage, version in open_stages(*open_version(url)).items():
        for found in _version(*version, samples, tokenizer):
            yield replace(found, name=f"{stage}: {found.name}") if stage else found


def _version(folder: Folder, manifest: Manifest, samples: int, tokenizer: str | None) -> Iterator[Inspected]:
    decode = _decoder(tokenizer, folder / "tokenizer")
    for source in manifest.sources:
        for split, parts in (("train", source.train), ("valid", source.valid)):
            for part in parts:
                shown = samples if part is (source.train or source.valid)[0] else 0
                name = f"{source.name} ({label_of(part.name)})"
                found = _prefix(name, Prefix(manifest.prefix(source, part)), shown, decode, source.kind)
                if part is parts[0] and split in source.predictions:
                    predictions = source.predictions[split]
                    found = replace(found, teacher_loss=predictions.loss, teacher_kept_mass=predictions.kept_mass)
                if source.has_distributions and part is (source.train or source.valid)[0]:
                    tokenized = read_record(Folder(manifest.store) / source.tokenized, MANIFEST, Tokenized)
                    found = replace(found, scores=tokenized.distributions if tokenized else ())
                yield found
    for format, export in manifest.exports.items():
        for shard in export.shards:
            yield _inspect_file(folder, f"{format}/{shard.name}", samples if shard is export.shards[0] else 0, decode)


def _prefix(name: str, prefix: Prefix, samples: int, decode: Decode, kind: str | None = None) -> Inspected:
    decoded = [decode_document(document, decode, _SHOWN_TOKENS, kind) for document in prefix.spread(samples)]
    return Inspected(
        name, f"megatron, {np.dtype(prefix.index.dtype).name}", prefix.tokens, prefix.index.documents, decoded
    )


def _inspect_file(folder: Folder, name: str, samples: int, decode: Decode) -> Inspected:
    path, size = folder.path(name), folder.size_bytes(name)
    if name.endswith(".bin") and folder.size_bytes(f"{name.removesuffix('.bin')}.idx") is not None:
        return _prefix(name, Prefix(path.removesuffix(".bin")), samples, decode)
    if size is None:
        raise DataError(f"{redact(path)} is missing.")
    with open_input(InputFile(path, name, size, "")) as file:
        format = format_of(name, file)
        if format is None:
            raise DataError(
                f"{redact(path)} is no intact file of tokens in a known format, and has no .idx beside it. To see "
                "what a file of records would become, inspect a blend file that names it."
            )
        if not format_class(format).holds_tokens:
            return _inspect_records(name, file, samples)
        tokens, stretches = format_class(format).read(redact(path), file, size)
        stretches = format_class(format).with_masks(folder, name, stretches)
        documents = stretches if format_class(format).marks_documents else _runs(stretches)
        shown = itertools.islice(documents, samples)
        decoded = [decode_document(document, decode, _SHOWN_TOKENS) for document in shown]
    return Inspected(name, format, tokens, None, decoded)


def _inspect_records(name: str, file: IO[bytes], samples: int) -> Inspected:
    texts = (json.dumps(record, ensure_ascii=False) for record in itertools.islice(read_records(name, file), samples))
    shown = [Decoded(None, [Stretch(text[:_SHOWN_CHARS], trained=True)], len(text) > _SHOWN_CHARS) for text in texts]
    return Inspected(name, "records", None, count_records(name, file), shown)


def _runs(stretches: Iterator[Document]) -> Iterator[Document]:
    """Cut a stream of tokens into pieces to show, for the formats that record no document boundaries."""
    for ids, mask, *_ in stretches:
        for start in range(0, len(ids), _SHOWN_TOKENS):
            yield Document(
                ids[start : start + _SHOWN_TOKENS], None if mask is None else mask[start : start + _SHOWN_TOKENS]
            )
