"""Looks once at a source's first records: for lists of messages as JSON text, and for judgements that it ignores."""

from collections import Counter

import msgspec

from tokenblend.documents.kinds.labelled import LABEL_FIELDS, holds_labels
from tokenblend.documents.records import JSON_MESSAGES, is_message, parse_records, split_lines, value_at
from tokenblend.errors import DataError
from tokenblend.hashing import key_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.read_loop import read_segments
from tokenblend.sources.record_lines import blocks_of
from tokenblend.sources.segments import TokenRows
from tokenblend.spec.model import Entry
from tokenblend.store.chunks import Tally
from tokenblend.store.layout import Store
from tokenblend.store.options import READING_VERSION, Reading, Recipe

_RECORDS_OF_A_FILE = 200

_MIXTURE_SHARE = 0.1
"""Of the sample. A smaller minority is left to the run, which counts every record that it reads."""


class Sample(msgspec.Struct):
    forms: dict[str, dict[str, int]] = {}
    """By field: how many values are `json` messages, a `list` of messages, or `text`."""
    labels: list[str] = []
    """The fields that say of each answer whether it is desirable."""
    rejected: list[str] = []
    """The fields that hold the other answer of a preference pair."""


def sample_of(recipe: Recipe, reading: Reading, listing: Listing, store: Store) -> Sample:
    """Look at the heads of the first, middle and last file, which no cap or chunk moves."""
    is_text = recipe.has_plain_texts and (reading.fields in ((), ("text",)) or recipe.content_type == "text")
    if is_text or recipe.compat or recipe.shard_format or not listing.files:
        return Sample()
    count = len(listing.files)
    rejected = [field.replace("chosen", "rejected") for field in recipe.read_fields if "chosen" in field]
    files = [listing.files[number] for number in sorted({0, count // 2, count - 1})]
    return _sample(files, reading, rejected, store)


def with_json_fields(recipe: Recipe, entry: Entry, sample: Sample) -> Recipe:
    """Settle `content_type: auto`."""
    fields = [field for field in sample.forms if field != "text"]
    if recipe.content_type != "auto" or not fields:
        return recipe
    json_fields = set(recipe.json_fields)
    for field in fields:
        forms = Counter(sample.forms[field])
        if min(forms["json"], forms["text"]) > _MIXTURE_SHARE * forms.total() and not entry.where:
            raise DataError(
                f"`{field}` holds a JSON list of messages in {forms['json']:,} of the {forms.total():,} records "
                f"looked at, and a text in {forms['text']:,}. Give texts and conversations a source each, with `path` "
                "or `where`. To train on the JSON as it is, set `content_type: text`."
            )
        if forms["json"] > forms["text"] or (forms["list"] and not forms["text"]):
            json_fields.add(field)
        elif forms["text"]:
            json_fields.discard(field)
    return msgspec.structs.replace(recipe, json_fields=tuple(sorted(json_fields)))


def _sample(files: list[InputFile], reading: Reading, rejected: list[str], store: Store) -> Sample:
    judgements = [*LABEL_FIELDS, *(field.split(".")[0] for field in rejected)]
    unread = tuple(field for field in judgements if field not in (*reading.delivered, *reading.beside))
    reading = msgspec.structs.replace(reading, beside=reading.beside + unread)
    options = msgspec.to_builtins(msgspec.structs.replace(reading, map=msgspec.UNSET)) | reading.map_key
    key = key_of(READING_VERSION, options, [[file.origin, file.full_stamp] for file in files])
    memo = store.memo("content-types", key, Sample)
    if sample := memo.read():
        return sample
    forms, is_whole = {field: Counter[str]() for field in reading.fields}, True
    labels, filled = set[str](), set[str]()
    for file in files:
        try:
            records = parse_records(_first_lines(file, reading), True, (), Tally())
        except DataError:  # the run reports it, if it reads this file
            is_whole = False
            continue
        for field, counts in forms.items():
            counts.update(filter(None, (_form_of(value_at(record, field)) for record in records.values())))
        labels.update(field for field in LABEL_FIELDS if holds_labels(field, records.values()))
        filled.update(field for field in rejected if any(value_at(record, field) for record in records.values()))
        if any(counts.keys() == {"list"} for counts in forms.values()):
            break  # data that has real lists has no need of JSON text
    sample = Sample({field: dict(counts) for field, counts in forms.items()}, sorted(labels), sorted(filled))
    if is_whole:
        memo.write(sample)
    return sample


def _first_lines(file: InputFile, reading: Reading) -> list[bytes]:
    """Give the first records of a file, or as many as its first segment holds."""
    with read_segments(file, reading) as segments:
        for segment in segments:
            data = segment.load_bounded()
            assert not isinstance(data, TokenRows)
            for _, block in blocks_of(data):
                if block.strip():
                    return split_lines(block)[:_RECORDS_OF_A_FILE]
    return []


def _form_of(value: object) -> str | None:
    if isinstance(value, list) and value and is_message(value[0]):
        return "list"
    if isinstance(value, str) and value.strip():
        return "json" if JSON_MESSAGES.match(value) else "text"
    return None
