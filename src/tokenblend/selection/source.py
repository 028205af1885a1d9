"""A source with its tokenizer, options and files pinned."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from tokenblend.documents.recipe import GPT2_END_ID, make_reading, make_recipe
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer, pin_tokenizer
from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.catalog import Catalog
from tokenblend.selection.content_type import sample_of, with_json_fields
from tokenblend.selection.file_memo import SourceMemo
from tokenblend.selection.judgements import ignored_label, ignored_rejections, label_refusal
from tokenblend.sources.files import Listing
from tokenblend.sources.listing.recorded import places_of, record_listing
from tokenblend.sources.listing.source import list_source
from tokenblend.sources.record_folders import with_folder_keys
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Entry
from tokenblend.spec.tree import Source, input_names, slug
from tokenblend.store import keys
from tokenblend.store.inputs import PackedList, SourceInputs
from tokenblend.store.layout import Store
from tokenblend.store.options import Mapper, Reading, Recipe, reading_key, text_key

GPT2_VOCABULARY_KEY = "a063f60b6caecffdc7a0387ba9d36f93"


class RecordedSource(NamedTuple):
    inputs: SourceInputs
    lists: list[PackedList]


@dataclass(frozen=True)
class ResolvedSource:
    source: Source
    store: Store
    seed: int
    tokenizer_label: str
    recipe: Recipe
    reading: Reading
    listing: Listing
    valid_listing: Listing | None
    places: list[str]
    """The paths and globs under which the files were found."""
    sampling: str

    @cached_property
    def recorded(self) -> RecordedSource:
        """Describe it for a version's record, once for all stages and variants."""
        lists = [record_listing(listing) for listing in (self.listing, self.valid_listing) if listing]
        inputs = SourceInputs(
            places=list(map(redact, self.places)),
            train=lists[0].key,
            valid=lists[1].key if self.valid_listing else None,
            chat_template=self.recipe.chat.templates["default"] if self.source.entry.chat_template else None,
            delimiter_id=self.reading.delimiter_id if self.recipe.shard_format else None,
        )
        return RecordedSource(inputs, lists)

    @property
    def chunks(self) -> Folder:
        return self.store.chunks(text_key(self.recipe))

    @property
    def reading_key(self) -> str:
        return reading_key(self.recipe, self.reading, LIMITS.chunk_bytes)

    @cached_property
    def size_bytes(self) -> int:
        return self.listing.size_bytes

    def listing_key(self) -> str:
        return self._listing_key

    @cached_property
    def _listing_key(self) -> str:
        listings = filter(None, (self.listing, self.valid_listing))
        return keys.listing_key(
            ((file.origin, file.name, file.full_stamp) for file in listing.files) for listing in listings
        )

    def load_memo(self) -> SourceMemo:
        name = f"{self.source.label}-{keys.memo_key(input_names(self.source.entry), self.reading_key)}"
        files = (file for listing in (self.listing, self.valid_listing) if listing for file in listing.files)
        return SourceMemo(self.store.memos("files") / name, files)

    def catalog(self, listing: Listing, memo: SourceMemo) -> Catalog:
        footers = self.store.memos("footers")
        return Catalog(listing.files, self.reading, memo, self.seed, footers, heads_only=self.sampling == "quick")


def resolve_source(context: Context, source: Source, pinned: PinnedTokenizer) -> ResolvedSource:
    spec, store, locked = context.spec, context.store, context.locked
    source = with_folder_keys(locked.with_template(source) if locked else source)
    entry, recipe = source.entry, make_recipe(source, spec, pinned)
    if locked:
        listing, valid_listing, places = locked.list_source(source, spec, store)
    else:
        listing, valid_listing = list_source(entry, store, [spec.store, spec.blend.output_dir])
        places = places_of(entry)
    recorded, mapper = locked.recorded(source) if locked else None, None
    if entry.map:
        mapper = Mapper(context.functions[entry.map], store.memos("mapped"), context.forces(source.name))
    if recorded and recorded.delimiter_id is not None:
        reading = make_reading(entry, recipe, None, mapper)
        reading = msgspec.structs.replace(reading, delimiter_id=recorded.delimiter_id)
    else:
        maker = _shard_tokenizer(entry, spec, pinned, store) if recipe.shard_format else None
        reading = make_reading(entry, recipe, maker, mapper)
    sample = sample_of(recipe, reading, listing, store)
    recipe = with_json_fields(recipe, entry, sample)
    if label := ignored_label(entry, recipe, sample):
        if spec.blend.outputs.model_fields_set == {"records"}:  # which has a column for it
            labelled = replace(source, entry=entry.model_copy(update={"label_field": label}))
            return resolve_source(context, labelled, pinned)
        if not locked:
            raise label_refusal(label)
    listing = msgspec.structs.replace(listing, warnings=[*listing.warnings, *ignored_rejections(entry, recipe, sample)])
    name = pinned.name.removesuffix("/tokenizer.json").removesuffix(".json")
    label = slug(name.rpartition("/")[2] if name.startswith("/") else name)
    seed, sampling = spec.blend.seed, spec.blend.sampling
    return ResolvedSource(source, store, seed, label, recipe, reading, listing, valid_listing, places, sampling)


def _shard_tokenizer(entry: Entry, spec: Spec, pinned: PinnedTokenizer, store: Store) -> PinnedTokenizer | None:
    """Pin the tokenizer that made the shards, whose end token may not be the blend's. None stands for GPT-2."""
    name, vocabulary_key, added = "GPT-2, as their header implies", GPT2_VOCABULARY_KEY, {"<|endoftext|>": GPT2_END_ID}
    if entry.tokenized_with == pinned.name:
        return pinned
    maker = pin_tokenizer(entry.tokenized_with, store, spec.blend.trust_remote_code) if entry.tokenized_with else None
    if maker:
        name, vocabulary_key, added = maker.name, maker.tokenizer.vocabulary_key, maker.tokenizer.added_tokens
    if vocabulary_key != pinned.tokenizer.vocabulary_key or not added.items() <= pinned.tokenizer.added_tokens.items():
        raise DataError(
            f"These shards were tokenized with {name}, and {pinned.name} has another vocabulary. "
            "Use the same tokenizer for the blend, or correct `tokenized_with`."
        )
    return maker
