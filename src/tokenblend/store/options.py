"""The options that decide a chunk's content, and the keys made of them."""

from typing import Any

import msgspec

from tokenblend.hashing import key_of

TOKENIZE_VERSION = 1
"""Raise it when the same input and options would give another chunk."""
TURNS_VERSION = 3
"""Likewise, but only for conversations and pairs, so that plain text stays cached."""
READING_VERSION = 3
"""Raise it when the same file would be cut into other segments."""


class Reading(msgspec.Struct, frozen=True):
    """The options that decide what records a file's bytes hold."""

    fields: tuple[str, ...]
    """The content field, or the prompt and response fields, where no template takes their place."""
    tools_field: str
    format: str | None
    encoding: str | None
    text_unit: str
    delimiter_id: int
    gpt2_implied: bool
    quoted: bool | None
    """None, where the blend does not say, reads quotes as True does but refuses a stray one."""
    template_fields: tuple[str, ...] = ()
    """What the record templates read. A file may lack some."""
    beside: tuple[str, ...] = ()
    """Fields that matter beside a conversation or a prompt, such as a system prompt."""
    records_field: str | None = None

    @property
    def delivered(self) -> tuple[str, ...]:
        """The fields that a reader delivers for every record, if the file has them."""
        return (*self.fields, *self.template_fields, self.tools_field)


class ChatRecipe(msgspec.Struct, frozen=True):
    templates: dict[str, str]
    variables: dict[str, str]
    reasoning_content: str
    tools_field: str
    system_fields: tuple[str, ...] | None = None
    """None means the usual names."""
    kwargs: dict[str, Any] = {}
    unrendered: str = "drop"


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer_key: str
    highest_id: int
    dtype: str
    fields: tuple[str, ...]
    """Where the content, or the prompt and the response, come from: a field, or a key of `record_templates`."""
    record_templates: dict[str, str] = {}
    read_fields: tuple[str, ...] = ()
    """The fields that these read. They follow from the two above."""
    content_type: str = "auto"
    json_fields: tuple[str, ...] = ()
    """Under `auto`: the fields whose strings are JSON lists of messages, throughout the source."""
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
    columns: dict[str, int] = {}
    """The version of each column that is computed, by name."""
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
    stays_whole = recipe.overlong == "split" and len(recipe.fields) == 1  # it is cut when it is merged
    pair = [TURNS_VERSION, recipe.prompt_format, recipe.separator, recipe.loss_mask]
    pair += [recipe.chat.reasoning_content == "strip", recipe.chat.system_fields]
    return key_of(
        TOKENIZE_VERSION,
        [recipe.tokenizer_key, recipe.dtype, recipe.prefix_ids, recipe.suffix_ids, recipe.eod_id],
        [recipe.fields, recipe.shard_format, recipe.compat],
        pair if len(recipe.fields) > 1 else None,
        [recipe.parse_special_tokens, recipe.flatten_newlines, recipe.keep_empty],
        [recipe.max_document_tokens, recipe.overlong] if recipe.max_document_tokens and not stays_whole else None,
        *_in_use(
            templates=recipe.record_templates,
            content_type=recipe.content_type != "auto" and recipe.content_type,
            json_fields=recipe.json_fields,
            columns=recipe.columns,
        ),
    )


def chat_key(recipe: Recipe) -> str:
    """The key of the options, for chunks that hold a conversation. Editing a chat template leaves text cached."""
    chat = recipe.chat
    return key_of(
        text_key(recipe),
        TURNS_VERSION,
        [chat.templates, chat.variables, chat.reasoning_content, chat.unrendered, recipe.loss_mask],
        [chat.tools_field, chat.system_fields, recipe.max_document_tokens],
        msgspec.json.encode(chat.kwargs).decode(),  # a template sees the order of keys
    )


def _in_use(**options: object) -> list[dict[str, object]]:
    """Give a key one more element only if an option is set, so that adding one leaves stores warm."""
    used = {name: value for name, value in options.items() if value}
    return [used] if used else []


def reading_key(recipe: Recipe, reading: Reading, chunk_bytes: int) -> str:
    """The key of all that decides which chunks a file gives."""
    return key_of(chat_key(recipe), _reading_options(reading), chunk_bytes, READING_VERSION)


def _reading_options(reading: Reading) -> dict[str, object]:
    return {
        "fields": reading.fields,
        "tools_field": reading.tools_field,
        "format": reading.format,
        "encoding": reading.encoding,
        "text_unit": reading.text_unit,
        "delimiter_id": reading.delimiter_id,
        "gpt2_implied": reading.gpt2_implied,
        "quoted": reading.quoted,
        "records_field": reading.records_field,
    }


def chunk_key(options_key: str, content_checksums: list[str]) -> str:
    return key_of(options_key, content_checksums)
