"""Defines and opens manifest.json: what a published version holds, and where it came from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, check_files, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.spec.values import Unit
from tokenblend.store.columns import COLUMNS, LOSS_MASK, in_table_order
from tokenblend.store.copies import DATA, is_copy
from tokenblend.store.exports import ExportCounts, Shard
from tokenblend.store.gathered import Gathered
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, SWEEP, SWEEP_INDEX, version_name
from tokenblend.store.prefixes import hash_of
from tokenblend.store.records import Counts, Duplicates, Part, encode_record, read_record
from tokenblend.wording import did_you_mean, some_of

_HASHED_FILES = ("data_blend.txt", "per_split.json", "config.yaml", "bad_records.jsonl")
_DIGITS = 20


class TokenizerRecord(msgspec.Struct):
    name: str
    commit: str | None
    key: str
    vocabulary_size: int
    engine: str | None = None


class TeacherRecord(msgspec.Struct):
    model: str
    commit: str | None
    key: str
    """Of its weights, and of the options that move its output."""
    top_k: int
    seq_length: int
    """The row length that its contexts were made for."""
    probe: tuple[float, ...] = ()
    """Of a teacher on a server: what it answered to fixed texts, which stands for its weights."""

    @property
    def identity(self) -> tuple[str, int, int]:
        """All of it that decides the predictions for given documents."""
        return self.key, self.top_k, self.seq_length


class PredictionsRecord(msgspec.Struct):
    """The teacher's predictions for one split of a source."""

    entry: str
    """The entry of the store that says where they are."""
    tokens: int
    loss: float
    """In nats a token, prompts included."""
    kept_mass: float
    """The probability of the `top_k` ids together, on average."""


class InputRecord(msgspec.Struct):
    location: list[str]
    commit: str | None
    files: int
    size_bytes: int


class SourceRecord(msgspec.Struct):
    """One source of a version. At weight 0 it has validation only: `train` is empty."""

    name: str
    weight: float
    cap: int | None
    drawn_tokens: int
    counts: Counts
    exhausted: bool
    masked: bool
    dtype: str
    input: InputRecord
    options_key: str
    valid_key: str | None
    validation_rule: dict[str, object] | None
    tokenized: str
    merged: str
    """These two are entries of the store."""
    train: list[Part]
    valid: list[Part]
    origins: str | None = None
    """The entry that says where each document came from."""
    benchmark_hits: dict[str, int] = {}
    drawn_documents: int | None = None
    """Under `target_documents`. `weight` and `cap` then count these, and `drawn_tokens` takes their mean length."""
    run_drawn_tokens: int | None = None
    run_distinct_tokens: int | None = None
    run_drawn_documents: int | None = None
    run_distinct_documents: int | None = None
    """For a stage: what it and those before it draw from the source, in the budget's unit, and how much is distinct."""
    overlong_in_rows: Literal["split", "truncate", "drop", "unstated"] | None = None
    """What becomes of a document that is longer than a row. Earlier releases did not record it."""
    predictions: dict[str, PredictionsRecord] = {}
    """By split, if the version has a teacher."""
    kind: str | None = None
    """Of its records. Earlier releases did not record it."""
    has_token_output: bool = True
    """False for prompts and judged answers, whose tokens only measure them."""
    gathered: Gathered | None = None
    """What the `records` export was made from. The version does not need its files."""
    has_distributions: bool = False
    """Whether its tokenized entry and the report describe scores, and so quote documents that were dropped."""
    is_mixed: bool = False
    """Whether it is an export of another blend, whose order and repeats are meant."""

    @property
    def drawn(self) -> int:
        """In the budget's unit."""
        return self.drawn_tokens if self.drawn_documents is None else self.drawn_documents

    @property
    def drawn_and_distinct(self) -> tuple[int, int]:
        """In the budget's unit; for a stage, in the run so far."""
        if self.drawn_documents is None:
            return self.run_drawn_tokens or self.drawn, self.run_distinct_tokens or self.counts.tokens
        return self.run_drawn_documents or self.drawn, self.run_distinct_documents or self.counts.documents

    @property
    def epochs(self) -> float:
        """How often the trainer sees each prepared token; for a stage, in the run so far."""
        drawn, distinct = self.drawn_and_distinct
        return drawn / distinct if drawn else 0.0

    @property
    def supplied_tokens(self) -> int:
        """What an export holds of it: all its tokens at least, unless more were prepared than its weight asks for."""
        is_pool = self.cap is not None and self.cap > self.drawn
        return self.drawn_tokens if is_pool else max(self.drawn_tokens, self.counts.tokens)

    @property
    def trainable_tokens(self) -> int:
        return sum(part.trainable_tokens for part in self.train)


class ExportRecord(msgspec.Struct):
    entry: str
    shards: list[Shard]
    counts: dict[str, int]
    packing_efficiency: float | None
    sources: dict[str, dict[str, ExportCounts]] = {}
    """By split, then by source. Empty in a manifest that the first release wrote."""
    eos_id: int | None = None
    pad_id: int | None = None
    """The token that ends its documents, and the one to pad with, for trainers whose config states them."""


class StageRecord(msgspec.Struct):
    name: str
    version: str
    """Each stage is a version of its own, in the same output folder."""


class Manifest(msgspec.Struct):
    version: str
    name: str
    tokens: int
    target_tokens: int | None
    seed: int
    store: str
    tokenizer: TokenizerRecord
    sources: list[SourceRecord]
    exports: dict[str, ExportRecord]
    warnings: list[str]
    files: dict[str, FileSum]
    """Everything in the version's folder but this file."""
    sampling: str = "quick"
    duplicates: list[Duplicates] = []
    is_copy: bool = False
    """A copy holds its own tokens, and `open_version` sets `store` to where they lie now."""
    shared_validation: bool = False
    """Whether validation is weighted by its own tokens, and so is the same at any weights."""
    stages: list[StageRecord] = []
    """A version that lists stages has no sources and no exports of its own."""
    content_id: str | None = None
    inputs_key: str | None = None
    """Of the lists of files in inputs.jsonl.gz. The first release recorded neither of these two."""
    stage: str | None = None
    after: list[str] = []
    """The folders of the versions whose documents it avoids."""
    after_content_ids: list[str | None] = []
    """Their content ids, by which they are known after a move."""
    ends_in_pad: list[str] = []
    """The sources whose documents end in the tokenizer's pad token."""
    teacher: TeacherRecord | None = None
    target_documents: int | None = None
    trainer_seed: int | None = None
    """If set, it orders the training split in place of `seed`."""

    @property
    def target(self) -> int | None:
        return self.target_tokens or self.target_documents

    @property
    def unit(self) -> Unit:
        return Unit.DOCUMENTS if self.target_documents else Unit.TOKENS

    @property
    def columns(self) -> list[str]:
        return columns_of(self.sources)

    @property
    def has_token_output(self) -> bool:
        return all(source.has_token_output for source in self.sources)

    def prefix(self, source: SourceRecord, part: Part) -> str:
        return f"{self.store}/{source.merged}/{part.name}"

    def weighted_parts(self, split: str) -> list[tuple[float, SourceRecord, Part]]:
        return weighted_parts(self.sources, split, self.shared_validation)

    def weighted_prefixes(self, split: str) -> list[tuple[float, str]]:
        return [(weight, self.prefix(source, part)) for weight, source, part in self.weighted_parts(split)]


def weighted_parts(
    sources: Sequence[SourceRecord], split: str, shared_validation: bool = False
) -> list[tuple[float, SourceRecord, Part]]:
    """List each part with its share of the tokens. A source's share is spread over its parts by their tokens."""
    weighted = []
    all_valid = sum(part.tokens for source in sources for part in source.valid)
    all_drawn = sum(source.drawn_tokens for source in sources)
    for source in sources:
        share = source.weight if source.drawn_documents is None else source.drawn_tokens / all_drawn
        parts = source.train if split == "train" else source.valid
        tokens = sum(part.tokens for part in parts)
        weight = tokens / all_valid if parts and split == "valid" and shared_validation else share
        weighted += [(weight * part.tokens / tokens, source, part) for part in parts]
    return weighted


def last_uses(stages: Iterable[Manifest]) -> dict[str, SourceRecord]:
    """Give each source as the last stage that draws from it has it, whose `run_` counts are those of the whole run."""
    return {source.name: source for stage in stages for source in stage.sources if source.weight}


def distinct_tokens(stages: Iterable[Manifest]) -> int:
    """Count a run's prepared tokens, so that one which several stages have counts once."""
    return sum(source.run_distinct_tokens or 0 for source in last_uses(stages).values())


def columns_of(sources: Iterable[SourceRecord]) -> list[str]:
    """Name the columns that any of the sources has."""
    return in_table_order(name for source in sources for part in source.train + source.valid for name in part.columns)


def encode_manifest(manifest: object) -> bytes:
    return msgspec.json.format(encode_record(manifest), indent=1) + b"\n"


def repair_advice(version: Folder) -> str:
    if is_copy(version):
        return "`tokenblend copy` from the original into this copy's folder writes the damaged files again."
    return (
        "Delete what is damaged and run the blend or its sweep again; --force writes everything anew. For an earlier "
        "version, use `tokenblend run --locked` with its folder, which also makes it the current one."
    )


def check_own_files(version: Folder, manifest: Manifest, *names: str) -> None:
    """Hash those of the named files that the version has."""
    check_files(
        version, {name: manifest.files[name] for name in names if name in manifest.files}, repair_advice(version)
    )


def read_current(output: Folder) -> tuple[Folder, Manifest] | None:
    version = output.pointer(CURRENT)
    manifest = read_record(output / version, MANIFEST, Manifest) if version else None
    return (output / version, manifest) if version and manifest else None


def open_version(url: str) -> tuple[Folder, Manifest]:
    """Open the current version of an output folder, a version's own folder, or DIR/stages/NAME. It may list stages."""
    parent, _, name = url.rpartition(f"/{STAGES}/")
    run = _read_version(Folder(parent)) if parent and "/" not in name else None
    if run and run[1].stages:
        if stage := open_stages(*run).get(name):
            return stage
        hint = did_you_mean(name, [stage.name for stage in run[1].stages], "stages")
        raise DataError(f"{redact(parent)} has no stage `{name}`. {hint}")
    if found := _read_version(Folder(url)):
        return found
    for sweep in (url, f"{url}/{SWEEP}"):
        if Folder(sweep).size_bytes(SWEEP_INDEX):
            raise DataError(
                f"{redact(sweep)} holds a sweep. Give one of its variants, such as {redact(sweep)}/run-000."
            )
    if is_copy(Folder(url)):
        raise DataError(f"{redact(url)} is an unfinished or damaged copy. Run the same `tokenblend copy` again.")
    raise DataError(
        f"{redact(url)} holds no blend, or its manifest.json is missing or damaged. Give a blend's `output_dir`."
    )


def open_blend(url: str) -> tuple[Folder, Manifest]:
    """Open a version that holds tokens: one stage, or a blend without stages."""
    folder, manifest = open_version(url)
    if manifest.stages:
        names = [stage.name for stage in manifest.stages]
        raise DataError(
            f"{redact(url)} has stages: {some_of(names, 20)}. Name one, as in {redact(url)}/{STAGES}/{names[0]}."
        )
    return folder, manifest


def require_token_output(url: str, manifest: Manifest) -> None:
    """Refuse to give a trainer the tokens of prompts or of judged answers."""
    if names := [source.name for source in manifest.sources if not source.has_token_output]:
        raise DataError(
            f"{redact(url)} has no tokens to train on: the records of {some_of(names)} are prompts, preference pairs "
            "or labelled answers. Give the trainer its `records` folder, as `tokenblend args` prints it."
        )


def open_stages(folder: Folder, manifest: Manifest) -> dict[str, tuple[Folder, Manifest]]:
    """Open a version's stages, in order. A version without stages stands for itself, under the name ""."""
    if manifest.stages and manifest.is_copy:
        return {stage.name: _open_copied_stage(folder, stage) for stage in manifest.stages}
    parent = folder.url.rpartition("/")[0]
    output = parent.removesuffix("/versions") if folder.url.endswith(version_name(manifest.version)) else parent
    stages = {stage.name: open_version(f"{output}/{version_name(stage.version)}") for stage in manifest.stages}
    return stages or {"": (folder, manifest)}


def _open_copied_stage(copy: Folder, stage: StageRecord) -> tuple[Folder, Manifest]:
    folder = copy / f"{STAGES}/{stage.name}"
    found = _read_version(folder)
    if not found or found[1].version != stage.version:
        raise DataError(f"{redact(folder.url)} does not hold version {stage.version}. Run `tokenblend copy` again.")
    return found


def _read_version(folder: Folder) -> tuple[Folder, Manifest] | None:
    version = folder.pointer(CURRENT)
    folder = folder / version if version else folder
    if (manifest := read_record(folder, MANIFEST, Manifest)) is None:
        if b'"format_version"' in (folder.read_if_there(MANIFEST) or b""):  # else it may be another program's
            raise _damaged(folder)
        return None
    if manifest.is_copy:
        manifest.store = folder.path(DATA)
    elif not version:
        own = folder / version_name(manifest.version)
        if own.size_bytes(MANIFEST) is not None:
            folder = own  # an output folder that lost its link on the way, as with `rsync -r` or an upload
    is_released = manifest.content_id is None and not manifest.is_copy
    if is_released and not released_manifest_holds(folder, manifest.files, manifest.weighted_prefixes("train")):
        raise _damaged(folder)
    return folder, manifest


def _damaged(version: Folder) -> DamagedFile:
    return DamagedFile(f"{redact(version.path(MANIFEST))} is damaged, or was edited. {repair_advice(version)}")


def released_manifest_holds(version: Folder, files: Mapping[str, FileSum], prefixes: list[tuple[float, str]]) -> bool:
    """Tell whether the manifest may be as it was written, given the files and weighted prefixes that it lists."""
    contents = {name: version.read_if_there(name) or b"" for name in _HASHED_FILES if name in files}
    if "per_split.json" not in contents or any(sum_of_bytes(data) != files[name] for name, data in contents.items()):
        return True  # there is no telling, and `verify` names that file
    texts = {name: data.decode("utf-8", "surrogateescape") for name, data in contents.items()}
    fields = json.loads(version.read(MANIFEST))
    del fields["format_version"]
    if key_of(fields | {"version": "", "files": {}}, texts)[:20] == fields["version"]:
        return True
    # Paths that were edited after a move change the hash. Then the weights must still be those that Megatron is given.
    listed = json.loads(texts["per_split.json"])["train"]
    was_moved = not listed[1].startswith(f"{fields['store']}/")
    return was_moved and listed[::2] == [f"{weight:.12g}" for weight, _ in prefixes]


def content_id(manifest: Manifest) -> str:
    """Hash the tokens, their columns, the weights and the teacher. No name, path, store or output format is part of it.

    Nor are the teacher's predictions, whose last bits vary with the device and the batch.
    """
    splits = [
        sorted([*part_content(part), f"{weight:.12g}"] for weight, _, part in parts)
        for parts in map(manifest.weighted_parts, ("train", "valid"))
    ]
    return key_of(splits, *(manifest.teacher.identity if manifest.teacher else ()))[:_DIGITS]


def content_id_of_stages(stages: list[Manifest]) -> str:
    return key_of([stage.content_id for stage in stages])[:_DIGITS]


def part_content(part: Part) -> list[object]:
    """Give what stands for a part's tokens and their columns. A mask of all ones says no more than none."""
    sums = {name: part.files[part.name + COLUMNS[name].suffix].pieces for name in part.columns}
    mask = sums.pop(LOSS_MASK.name, [])
    return [hash_of(part.name), mask if part.trainable_tokens < part.tokens else [], *sums.items()]


def stray_shards(version: Folder, manifest: Manifest) -> list[str]:
    """Trainers find shards by a pattern, so every file counts that ends as one of the export's own does."""

    def strays_of(format: str) -> list[str]:
        own = {name for shard in manifest.exports[format].shards for name in shard.files}
        suffixes = {PurePosixPath(name).suffix for name in own}
        others = [PurePosixPath(file.name) for file in (version / format).files() if file.name not in own]
        return [f"{format}/{path}" for path in others if path.suffix in suffixes and not path.name.startswith(".")]

    return [name for names in version.each(strays_of, manifest.exports) for name in names]


def describe_stray(path: str) -> str:
    return f"{path} is no part of this version, and a trainer would read it as a shard."
