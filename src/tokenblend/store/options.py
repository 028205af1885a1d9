"""The options that decide a chunk's content, and the keys made of them."""

from typing import Any

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.functions.function import Function
from tokenblend.hashing import key_of

TOKENIZE_VERSION = 1
"""Raise it when the same input and options would give another chunk."""
TURNS_VERSION = 3
"""Likewise, but only for conversations and pairs, so that plain text stays cached."""
READING_VERSION = 3
"""Raise it when the same file would be cut into other segments."""


class Mapper(msgspec.Struct, frozen=True):
    """A source's `map`."""

    function: Function
    cache: Folder
    force: bool
    """Whether to call the function though its records are cached. These two are in no key."""


class Reading(msgspec.Struct, frozen=True):
    """The options that decide what records a file's bytes hold."""

    fields: tuple[str, ...]
    """The fields that every record must have."""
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
    content_field: str | None = None
    """The field that holds a whole text or conversation, if the source names one."""
    map: Mapper | msgspec.UnsetType = msgspec.UNSET

    @property
    def map_key(self) -> dict[str, str]:
        """What `map` adds to a key."""
        return {"map": self.map.function.key} if self.map else {}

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
    kind: str
    """The name of a kind of record in `documents/kinds/`. The next four are what it says of the source."""
    kind_key: list[object] | None = None
    has_plain_texts: bool = True
    """Whether a record that no chat template renders is a plain text: one that may be split, and has no prompt."""
    has_token_output: bool = True
    """Whether a trainer may read its tokens. Otherwise they only measure it, and `records` is its one output."""
    fields: tuple[str, ...]
    """Where each of the kind's parts comes from: a field, or a key of `record_templates`."""
    record_templates: dict[str, str] = {}
    read_fields: tuple[str, ...] = ()
    """The fields that these read. They follow from the two above."""
    id_field: str | None = None
    """The field that states a document's id, in place of a hash of its content."""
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

    @property
    def required_fields(self) -> tuple[str, ...]:
        """The fields that every record must have. A template's may be absent."""
        return tuple(field for field in self.fields if field not in self.record_templates)

    @property
    def content_field(self) -> str | None:
        """The field that holds a whole text or conversation, if the source names one."""
        return self.fields[0] if self.has_plain_texts and not self.record_templates else None

    @property
    def reads_export(self) -> bool:
        """Whether its records are those of a `records` folder, in which other fields are no part of the document."""
        return self.id_field is not None

    @property
    def splits_texts(self) -> bool:
        """Whether overlong texts stay whole in their chunks, for the merge to split."""
        return self.overlong == "split" and self.has_plain_texts

    def has_turns(self, has_chat: bool) -> bool:
        """Tell whether the documents have prompts, and so are never split, given whether a chat template made any."""
        return has_chat or not self.has_plain_texts


def text_key(recipe: Recipe) -> str:
    """The key of the options, for chunks that hold no conversation."""
    cuts = recipe.max_document_tokens and not recipe.splits_texts
    return key_of(
        TOKENIZE_VERSION,
        [recipe.tokenizer_key, recipe.dtype, recipe.prefix_ids, recipe.suffix_ids, recipe.eod_id],
        [recipe.fields, recipe.shard_format, recipe.compat],
        recipe.kind_key,
        [recipe.parse_special_tokens, recipe.flatten_newlines, recipe.keep_empty],
        [recipe.max_document_tokens, recipe.overlong] if cuts else None,
        *_in_use(
            templates=recipe.record_templates,
            content_type=None if recipe.content_type == "auto" else recipe.content_type,
            json_fields=recipe.json_fields,
            columns=recipe.columns,
            id_field=recipe.id_field,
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
        **reading.map_key,
    }


def chunk_key(options_key: str, content_checksums: list[str]) -> str:
    return key_of(options_key, content_checksums)
