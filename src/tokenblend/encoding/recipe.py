"""Everything that decides a chunk's tokens, besides the input itself."""

import msgspec

from tokenblend.hashing import key_of

TOKENIZE_VERSION = 1
"""Raise it when the same input and options would give another chunk."""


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

    @property
    def text_key(self) -> str:
        return key_of(
            TOKENIZE_VERSION,
            [self.tokenizer_key, self.dtype, self.prefix_ids, self.suffix_ids, self.eod_id],
            [self.fields, self.shard_format, self.compat],
            [self.prompt_format, self.separator, self.loss_mask] if len(self.fields) > 1 else None,
            [self.parse_special_tokens, self.flatten_newlines, self.keep_empty],
            [self.max_document_tokens, self.overlong] if self.max_document_tokens else None,
        )

    @property
    def chat_key(self) -> str:
        """For chunks that hold a conversation. Editing a chat template thus leaves plain text cached."""
        chat = self.chat
        return key_of(
            self.text_key, chat.templates, chat.variables, chat.reasoning_content, chat.tools_field, self.loss_mask
        )
