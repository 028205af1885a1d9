"""The resolve step: a source with its tokenizer, options and files pinned."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenblend.encoding.engines import EXACT_BY_DEFINITION
from tokenblend.encoding.recipe import ChatRecipe, Recipe
from tokenblend.encoding.tokenizer import BACKEND, PinnedTokenizer, pin_tokenizer
from tokenblend.errors import BlendFileError, DataError
from tokenblend.formats.megatron import dtype_for
from tokenblend.hashing import key_of
from tokenblend.sources.files import Listing
from tokenblend.sources.layout import CHUNK_BYTES, Reading
from tokenblend.sources.listing import list_source
from tokenblend.spec.loading import Spec
from tokenblend.spec.model import Entry
from tokenblend.spec.tree import Source, slug
from tokenblend.steps.catalog import Catalog
from tokenblend.steps.memo import Memo
from tokenblend.storage.folder import Folder
from tokenblend.store import Store

GPT2_VOCABULARY_KEY = "a063f60b6caecffdc7a0387ba9d36f93"
_GPT2_END_ID = 50256
READING_VERSION = 1
"""Raise it when the same file would be cut into other segments."""


@dataclass(frozen=True)
class Resolved:
    source: Source
    store: Store
    seed: int
    tokenizer_label: str
    recipe: Recipe
    reading: Reading
    listing: Listing
    valid_listing: Listing | None

    @property
    def chunks(self) -> Folder:
        return self.store.chunks(self.recipe.text_key)

    @property
    def reading_key(self) -> str:
        return key_of(self.recipe.chat_key, msgspec.to_builtins(self.reading), CHUNK_BYTES, READING_VERSION)

    def listing_key(self) -> str:
        listings = filter(None, (self.listing, self.valid_listing))
        return key_of([[(file.origin, file.name, file.full_stamp) for file in one.files] for one in listings])

    def load_memo(self) -> Memo:
        return Memo(self.store.memos("files") / f"{self.source.label}-{self.reading_key}")

    def catalog(self, listing: Listing, memo: Memo) -> Catalog:
        return Catalog(listing.files, self.reading, memo, self.seed)


def resolve_source(source: Source, spec: Spec, pinned: PinnedTokenizer, store: Store) -> Resolved:
    entry, recipe = source.entry, make_recipe(source, spec, pinned)
    listing, valid_listing = list_source(entry, store, [spec.store, spec.blend.output_dir])
    maker = _shard_tokenizer(entry, spec, pinned, store) if recipe.shard_format else None
    delimiter = delimiter_id(maker, entry.eod_token) if maker and entry.format == "llmc" else _GPT2_END_ID
    reading = Reading(
        fields=recipe.fields,
        tools_field=entry.tools_field,
        format=entry.format,
        encoding=entry.encoding,
        text_unit=entry.text_unit,
        delimiter_id=delimiter,
        gpt2_implied=entry.tokenized_with is None,
        quoted=entry.quoted,
    )
    name = pinned.name.removesuffix("/tokenizer.json").removesuffix(".json")
    label = slug(name.rpartition("/")[2] if name.startswith("/") else name)
    return Resolved(source, store, spec.blend.seed, label, recipe, reading, listing, valid_listing)


def eod_id(pinned: PinnedTokenizer, eod_token: str | None) -> int | None:
    if eod_token is None:
        return pinned.tokenizer.eod_id
    if (found := pinned.tokenizer.added_tokens.get(eod_token)) is None:
        from tokenizers import Tokenizer

        backend = Folder(pinned.folder).read_if_there(BACKEND)
        found = Tokenizer.from_buffer(backend).token_to_id(eod_token) if backend else None
    if found is None:
        raise BlendFileError(f"`eod_token`: {pinned.name} has no token {eod_token!r}. Name one of its special tokens.")
    return found


def _required_eod_id(pinned: PinnedTokenizer, eod_token: str | None) -> int:
    if (found := eod_id(pinned, eod_token)) is None:
        examples = ", ".join(map(repr, list(pinned.tokenizer.added_tokens)[:5])) or "none"
        raise BlendFileError(
            f"`tokenizer`: {pinned.name} names no EOS token. Set `eod_token` to the token that should end a "
            f"document (its added tokens: {examples})."
        )
    return found


def delimiter_id(pinned: PinnedTokenizer, eod_token: str | None) -> int:
    """What starts a document in llm.c's shards: the BOS of a tokenizer that adds one, else the end token."""
    prefix = pinned.tokenizer.prefix_ids
    return prefix[0] if prefix and not eod_token else _required_eod_id(pinned, eod_token)


def make_recipe(source: Source, spec: Spec, pinned: PinnedTokenizer) -> Recipe:
    entry, tokenizer = source.entry, pinned.tokenizer
    engine = tokenizer.engine
    if spec.blend.engine == "reference" and engine not in EXACT_BY_DEFINITION:
        engine = "tokenizers"
    if engine == "transformers" and spec.blend.trust_remote_code:
        engine = "remote_code"
    # Megatron's own tools leave a margin below 65,536.
    dtype = "<i4" if entry.compat and tokenizer.highest_id + 1 >= 65_500 else dtype_for(tokenizer.highest_id)
    is_pair = entry.prompt_field and entry.response_field
    return Recipe(
        tokenizer_key=tokenizer.key,
        highest_id=tokenizer.highest_id,
        dtype=dtype,
        fields=(entry.prompt_field or "", entry.response_field or "") if is_pair else (entry.content_field,),
        prompt_format=entry.prompt_format,
        separator=entry.separator,
        prefix_ids=tokenizer.prefix_ids if entry.add_bos else (),
        suffix_ids=tokenizer.suffix_ids if entry.append_eod or entry.compat else (),
        eod_id=_required_eod_id(pinned, entry.eod_token) if entry.append_eod else None,
        parse_special_tokens=entry.parse_special_tokens,
        flatten_newlines=entry.flatten_newlines,
        keep_empty=entry.keep_empty,
        loss_mask=entry.loss_mask,
        max_document_tokens=entry.max_document_tokens,
        overlong=entry.overlong,
        compat=entry.compat,
        shard_format=entry.format if entry.format in ("llmc", "megatron") else None,
        chat=ChatRecipe(
            templates={"default": _template_text(entry.chat_template)}
            if entry.chat_template
            else tokenizer.chat_templates,
            variables=tokenizer.special_tokens,
            reasoning_content=entry.reasoning_content,
            tools_field=entry.tools_field,
        ),
        tokenizer_folder=pinned.folder,
        engine=engine,
    )


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BlendFileError(f"`chat_template` is neither a Jinja template nor a readable file: {error}") from None


def _shard_tokenizer(entry: Entry, spec: Spec, pinned: PinnedTokenizer, store: Store) -> PinnedTokenizer | None:
    """The tokenizer that made the shards, whose end token may not be the blend's. None is GPT-2."""
    name, vocabulary_key, added = "GPT-2, as their header implies", GPT2_VOCABULARY_KEY, {"<|endoftext|>": _GPT2_END_ID}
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
