"""The options that decide a chunk's content, and the keys made of them."""

import msgspec

from tokenblend.hashing import key_of

TOKENIZE_VERSION = 1
"""Raise it when the same input and options would give another chunk."""
READING_VERSION = 1
"""Raise it when the same file would be cut into other segments."""


class Reading(msgspec.Struct, frozen=True):
    """The options that decide what records a file's bytes hold."""

    fields: tuple[str, ...]
    """The content field, or the prompt and response fields."""
    tools_field: str
    format: str | None
    encoding: str | None
    text_unit: str
    delimiter_id: int
    gpt2_implied: bool
    quoted: bool


class ChatRecipe(msgspec.Struct, frozen=True):
    templates: dict[str, str]
    variables: dict[str, str]
    reasoning_content: str
    tools_field: str


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer_key: str
    highest_id: int
    dtype: str
    fields: tuple[str, ...]
    prompt_format: str
    separator: str
    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    eod_id: int | None
    """What is appended to a text; None appends nothing."""
    parse_special_tokens: bool
    flatten_newlines: bool
    keep_empty: bool
    loss_mask: bool
    max_document_tokens: int | None
    overlong: str
    compat: str | None
    shard_format: str | None
    chat: ChatRecipe
    # These two say how the work is done, and are in no key.
    tokenizer_folder: str
    engine: str


def text_key(recipe: Recipe) -> str:
    """The key of the options, for chunks that hold no conversation."""
    return key_of(
        TOKENIZE_VERSION,
        [recipe.tokenizer_key, recipe.dtype, recipe.prefix_ids, recipe.suffix_ids, recipe.eod_id],
        [recipe.fields, recipe.shard_format, recipe.compat],
        [recipe.prompt_format, recipe.separator, recipe.loss_mask] if len(recipe.fields) > 1 else None,
        [recipe.parse_special_tokens, recipe.flatten_newlines, recipe.keep_empty],
        [recipe.max_document_tokens, recipe.overlong] if recipe.max_document_tokens else None,
    )


def chat_key(recipe: Recipe) -> str:
    """The key of the options, for chunks that hold a conversation. Editing a chat template leaves text cached."""
    chat = recipe.chat
    return key_of(
        text_key(recipe), chat.templates, chat.variables, chat.reasoning_content, chat.tools_field, recipe.loss_mask
    )


def reading_key(recipe: Recipe, reading: Reading, chunk_bytes: int) -> str:
    """The key of all that decides which chunks a file gives."""
    options = {
        "fields": reading.fields,
        "tools_field": reading.tools_field,
        "format": reading.format,
        "encoding": reading.encoding,
        "text_unit": reading.text_unit,
        "delimiter_id": reading.delimiter_id,
        "gpt2_implied": reading.gpt2_implied,
        "quoted": reading.quoted,
    }
    return key_of(chat_key(recipe), options, chunk_bytes, READING_VERSION)


def chunk_key(options_key: str, content_checksums: list[str]) -> str:
    return key_of(options_key, content_checksums)
