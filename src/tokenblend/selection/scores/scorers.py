"""What gives a score: a model, which reads a document's text, or a user's function, which gets its whole record."""

import functools
import json
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np
import xxhash

from tokenblend.documents.kinds import contents_of
from tokenblend.documents.records import BadRecordError, parse_line
from tokenblend.errors import BlendFileError, DataError
from tokenblend.executors.workers import Workers
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.functions.calling import FunctionError, calling
from tokenblend.functions.function import Function
from tokenblend.hashing import Hashes, key_of, seed_of
from tokenblend.models.scoring import ScoringModel, pin_scoring_model
from tokenblend.run.context import Context
from tokenblend.selection.candidates import Candidates, OfChunk
from tokenblend.sources.record_lines import filled_lines
from tokenblend.sources.segments import Segment
from tokenblend.spec.scores import Score
from tokenblend.store.chunks import Tally
from tokenblend.store.inputs import RecordedScorer
from tokenblend.store.memos import PackedMemo
from tokenblend.store.options import Recipe
from tokenblend.store.scores import Scores


class Scorer(msgspec.Struct, frozen=True):
    filter_fields: ClassVar[tuple[str, ...] | None] = ()
    """With which the files are opened for `inputs`."""
    is_forced_too: ClassVar[bool] = False
    """Whether --force scores again."""

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def recorded(self) -> RecordedScorer:
        return RecordedScorer(self.key)

    def workers(self, context: Context) -> Workers:
        return context.workers

    def hashes(self, candidates: Candidates) -> Hashes:
        """Hash all that it sees of each candidate. Its cache is by these."""
        raise NotImplementedError

    def inputs(self, recipe: Recipe, segment: Segment, chunk: OfChunk) -> list[bytes]:
        """In a worker that has read a segment: give what `score` needs of each of its candidates."""
        raise NotImplementedError

    def score(self, inputs: list[bytes], place_of: Callable[[int], str]) -> Scores:
        """In one of `workers`. `place_of` gives the file and row of an input, by its number."""
        raise NotImplementedError


def texts_of(recipe: Recipe, most_chars: int, segment: Segment, chunk: OfChunk) -> list[str]:
    """Give the start of what each candidate says, which no tokenizer or chat template moves."""
    records = segment.load()
    assert isinstance(records, bytes)
    lines = records.split(b"\n")
    wanted = [lines[line] + b"\n" for line in chunk.lines]
    texts = list(contents_of(b"".join(wanted), recipe, Tally()).values())
    if len(texts) < len(wanted):  # a bare text is a record only among others like it
        texts = [contents_of(line, recipe, Tally())[0] for line in wanted]
    return [text[:most_chars] for text in texts]


class ModelScorer(Scorer, frozen=True):
    scoring: ScoringModel

    @property
    def key(self) -> str:
        return self.scoring.key

    @property
    def recorded(self) -> RecordedScorer:
        return RecordedScorer(self.key, self.scoring.model.commit)

    def workers(self, context: Context) -> Workers:
        return context.workers_for(self.scoring.model)

    def hashes(self, candidates: Candidates) -> Hashes:
        return candidates.ids

    def inputs(self, recipe: Recipe, segment: Segment, chunk: OfChunk) -> list[bytes]:
        return [text.encode() for text in texts_of(recipe, self.scoring.most_chars, segment, chunk)]

    def score(self, inputs: list[bytes], place_of: Callable[[int], str]) -> Scores:
        return self.scoring.score([text.decode() for text in inputs])


def records_of(recipe: Recipe, segment: Segment, lines: Sequence[int]) -> list[dict[str, Any]]:
    """Give some of a segment's records, with the fields that its file was opened for and those of its folders."""
    all_lines, records = dict(filled_lines(segment.filter_lines().split(b"\n"))), []
    for line in lines:
        try:
            record = parse_line(all_lines[line], Tally())
        except BadRecordError as error:
            raise DataError(f"has a row whose fields cannot be read for a score: {error}.") from None
        if not isinstance(record, dict):  # a bare text or conversation
            record = {recipe.content_field: record}
        records.append({**(segment.partition_fields or {}), **record})
    return records


def _hash_records(segment: Segment, chunk: OfChunk) -> bytes:
    seed = seed_of(segment.partition_fields, segment.content_fields)
    lines = segment.filter_lines().split(b"\n")
    return np.fromiter((xxhash.xxh3_64_intdigest(line, seed) for line in lines), "<u8").tobytes()


class FunctionScorer(Scorer, frozen=True):
    filter_fields = None
    is_forced_too = True  # it may read files or servers, which no key covers
    function: Function

    @property
    def key(self) -> str:
        return key_of("score", self.function.key)

    def hashes(self, candidates: Candidates) -> Hashes:
        """Hash the whole records. That is remembered for each segment, so that a new weight need not read the input."""
        job, files = candidates.fetcher.blank_job, candidates.fetcher.catalog.files
        folder, by_chunk = candidates.fetcher.context.store.memos("record-hashes"), candidates.by_chunk()
        memos = {}
        for address in by_chunk:
            file = files[address.file]
            key = key_of(job.reading_key, file.url, file.origin, file.full_stamp, address[1:])
            memos[address] = PackedMemo(folder, key, bytes)
        hashes, is_unknown = np.empty(len(candidates), np.uint64), np.ones(len(candidates), bool)
        with ahead(PackedMemo.read, [] if job.force else memos.values(), at_once(folder.url)) as stored:
            for own, packed in zip(by_chunk.values(), stored, strict=False):
                if packed:
                    hashes[own], is_unknown[own] = np.frombuffer(packed, "<u8")[candidates.lines[own]], False
        unknown = np.flatnonzero(is_unknown)
        for found, packed in candidates[unknown].visit(_hash_records, self.filter_fields):
            own = unknown[found]
            hashes[own] = np.frombuffer(packed, "<u8")[candidates.lines[own]]
            memos[candidates.addresses[candidates.chunks[own[0]]]].write(packed)
        return hashes

    def inputs(self, recipe: Recipe, segment: Segment, chunk: OfChunk) -> list[bytes]:
        return [json.dumps(record).encode() for record in records_of(recipe, segment, chunk.lines)]

    def score(self, inputs: list[bytes], place_of: Callable[[int], str]) -> Scores:
        scores = np.empty(len(inputs))
        with calling(self.function) as call:
            for number, record in enumerate(inputs):
                try:
                    score = call(json.loads(record))
                except FunctionError as error:
                    raise DataError(f"{place_of(number)}: {error}") from error
                if not isinstance(score, numbers.Real | np.bool_ | None):
                    problem = f"must return a number or None, but it returned {type(score).__name__}"
                    raise DataError(f"{place_of(number)}: `{self.function}` {problem}.")
                scores[number] = np.nan if score is None else score
        return scores


def pin_scorers(context: Context) -> dict[str, Scorer]:
    scorers: dict[str, Scorer] = {}
    for name, score in context.spec.blend.scores.items():
        try:
            if score.function:
                scorers[name] = FunctionScorer(context.functions[score.function])
            else:
                scorers[name] = _pin_model(context, name, score)
        except BlendFileError as error:
            raise BlendFileError(f"`scores.{name}`: {error}") from None
    return scorers


def _pin_model(context: Context, name: str, score: Score) -> Scorer:
    """Under --locked, pin the version's. Today's blend file may say where that is now, and where to run it."""
    pin = functools.partial(
        pin_scoring_model, store=context.store, trust_remote_code=context.spec.blend.trust_remote_code
    )
    locked = context.locked
    recorded = (locked.inputs.header.scorers or {}).get(name) if locked else None
    if not locked or not recorded:
        return ModelScorer(pin(score))
    moved: dict[str, str | None] = {"revision": recorded.commit} if recorded.commit else {}
    today = locked.today.blend.scores.get(name) if locked.today else None
    if today and bool(today.url) == bool(score.url):
        moved |= {"url": today.url, "device": today.device}
        if os.path.isabs(today.model) and not today.url:
            moved["loss" if score.loss else "classifier"] = today.model
    scorer = ModelScorer(pin(score.model_copy(update=moved)))
    if scorer.key != recorded.key and not score.url:  # the key of a server's weights differs from store to store
        raise BlendFileError(f"{scorer.scoring.model.name} is not the model that made the version. Restore that one.")
    return scorer
