"""Defines the keys that sources inherit. The field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenblend.spec.code import FunctionName
from tokenblend.spec.scores import KeepBest
from tokenblend.spec.values import (
    Count,
    Encoding,
    LibraryOptions,
    Positive,
    Section,
    TemplateVariables,
    Text,
    Texts,
    text_as_list,
)

_USUAL_MAX_EPOCHS = 40.0
"""More repeats teach a model nothing, and mostly come from a wrong weight or a source that lacks its data."""


class Validation(Section):
    tokens: Count | None = None
    """Hold out this many tokens."""
    documents: Count | None = None
    """Hold out this many documents."""
    fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Hold out this share of the documents, chosen by content. Reads the whole source."""
    split: Text | None = None
    """Use this split of the source's `hf_dataset`."""
    path: Texts | None = None
    """Use these files."""
    files: Texts | None = None
    """Use these files of the source's `hf_dataset`."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        sizes, places = self.given("tokens", "documents"), self.given("split", "path", "files", "fraction")
        if len(sizes) > 1 or len(places) > 1 or (sizes and self.fraction) or not sizes + places:
            raise ValueError(
                "give one of `tokens`, `documents`, `fraction`, `split`, `path` or `files` "
                "(`tokens` or `documents` may also limit one of the last three)"
            )
        return self


def keys_of(*parts: str) -> tuple[str, ...]:
    """Give the keys that name these parts of a record."""
    return tuple(f"{part}_{way}" for part in parts for way in ("field", "template"))


_RIVAL_PARTS = {
    "content": ("prompt", "response", "chosen", "rejected"),
    "prompt": ("content",),
    "response": ("chosen", "rejected"),
    "chosen": ("content", "response", "label"),
    "rejected": ("content", "response", "label"),
    "label": ("chosen", "rejected"),
}
PART_KEYS = keys_of(*_RIVAL_PARTS)
RIVAL_KEYS = {
    key: tuple(rival for rival in keys_of(part, *rivals) if rival != key)
    for part, rivals in _RIVAL_PARTS.items()
    for key in keys_of(part)
}
"""Keys that say the same thing in another way. Setting one puts aside those that are inherited."""


class FilterOptions(Section):
    """The keys of the filters that a source can set by itself."""

    min_document_tokens: Count | None = None
    """Leave out documents with fewer tokens, special tokens included."""
    where: Text | None = None
    """A Jinja expression over fields and scores. Those of the file, the group and the source must all hold."""


class SourceOptions(FilterOptions):
    """Keys that a source takes from its group or from the top of the file, unless it sets them itself."""

    map: FunctionName | None = None
    """./file.py:function or package.module:function. It gets each record first, and returns one, or None to drop it."""
    content_field: Text = "text"
    """The field that holds a text or a list of messages; `a.b` reaches into an object."""
    content_template: Text | None = None
    """Jinja that makes the text from a record's fields, in place of `content_field`."""
    content_type: Literal["auto", "text", "messages"] = "auto"
    """Whether the content is a text or a list of messages, which may be stored as JSON text."""
    records_field: Text | None = None
    """The key under which a JSON file keeps its list of records; `a.b` reaches into an object."""
    prompt_field: Text | None = None
    """The field that holds the prompt. With no answer named, the source is one of prompts alone."""
    response_field: Text | None = None
    """The field that holds the response."""
    prompt_template: Text | None = None
    """Jinja that makes the prompt from a record's fields, in place of `prompt_field`."""
    response_template: Text | None = None
    """Jinja that makes the response from a record's fields, in place of `response_field`."""
    chosen_field: Text | None = None
    """The field that holds a preference pair's better answer. Without `prompt_field`, it starts with the prompt."""
    rejected_field: Text | None = None
    """The field that holds its worse answer."""
    label_field: Text | None = None
    """The field that says whether the response, or a conversation's last turn, is desirable, as KTO needs."""
    chosen_template: Text | None = None
    """Jinja in place of `chosen_field`."""
    rejected_template: Text | None = None
    """Jinja in place of `rejected_field`."""
    label_template: Text | None = None
    """Jinja that prints true or false, in place of `label_field`."""
    prompt_format: Literal["plain", "chat"] = "plain"
    """Join prompt and response with `separator`, or put them through the chat template."""
    separator: str = "\n"
    """The text between a plain prompt and its response."""
    tools_field: Text = "tools"
    """The field that holds a conversation's tool definitions."""
    chat_template: Text | None = None
    """A Jinja template, or the path of one, in place of the tokenizer's."""
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    """Variables for the chat template. A record's own `chat_template_kwargs` override them."""
    system_field: Annotated[
        list[Text] | None, BeforeValidator(text_as_list, json_schema_input_type=str | list[str] | None)
    ] = None
    """The fields that may hold a system prompt beside the turns; by default the usual names, and `[]` for none."""
    reasoning_content: Literal["auto", "inline", "strip", "native"] = "auto"
    """Put reasoning inline in <think> tags, strip it, or leave it to the template. `auto` prefers the last."""
    unrendered: Literal["drop", "keep"] = "drop"
    """For conversations that the template renders only in part. Unstated, they count against `max_bad_fraction`."""
    loss_mask: bool = True
    """Record which tokens of a conversation or a response are trained on."""
    add_bos: bool = True
    """Apply the tokenizer's own rule for the start of a text."""
    append_eod: bool = True
    """End each text document in one end-of-document token."""
    eod_token: Text | None = None
    """The end-of-document token, in place of the tokenizer's EOS."""
    parse_special_tokens: bool = False
    """Turn a special token that is spelled out inside a text into its id."""
    flatten_newlines: bool = False
    """Replace each newline of a text by a space."""
    keep_empty: bool = False
    """Keep empty texts as documents."""
    max_document_tokens: Annotated[Count, Field(ge=4)] | None = None
    """The longest document, special tokens included."""
    overlong: Literal["truncate", "drop", "split"] = "truncate"
    """What happens to a document past `max_document_tokens`, or to a conversation that is longer than a row."""
    compat: Literal["megatron", "modelopt"] | None = None
    """Preset the options so that the bytes equal that tool's."""
    max_bad_fraction: Annotated[float, Field(ge=0, le=1)] = 0.001
    """The share of consumed records that may be bad, or not rendered, before the source fails."""
    incomplete: Literal["fail", "allow"] = "fail"
    """What happens when shards are missing or empty, or files are gone since the current version."""
    keep_best: KeepBest | None = None
    """Keep only the documents that rank highest by a score or a field."""
    max_samples: Count | None = None
    """Take at most this many documents."""
    max_epochs: Annotated[
        Positive, BeforeValidator(lambda limit: _USUAL_MAX_EPOCHS if limit is None else limit, float | None)
    ] = _USUAL_MAX_EPOCHS
    """How often the weights may repeat the source; see `over_max_epochs`."""
    validation: Validation | None = None
    """What to hold out of each source."""
    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "llmc", "megatron"] | None = None
    """The type of the files; found from their content when omitted, except for token shards."""
    encoding: Encoding | None = None
    """The character encoding of text files that are not UTF-8 and have no byte order mark."""
    quoted: bool = True
    """Whether quotes enclose cells in CSV and TSV. Stating true also accepts a cell whose lines look like rows."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file."""
    tokenized_with: Text | None = None
    """The tokenizer that made these token shards."""
    max_shards: Count | None = None
    """Read only the first so many token shards."""
    storage_options: LibraryOptions = Field(default_factory=dict)
    """Arguments for the fsspec file system of `path`."""

    def names_part(self, part: str) -> bool:
        return any(getattr(self, key) for key in keys_of(part))

    @model_validator(mode="after")
    def _one_way_to_each_part(self) -> Self:
        for part in _RIVAL_PARTS:
            if (
                getattr(self, f"{part}_template")
                and f"{part}_field" in self.model_fields_set
                and getattr(self, f"{part}_field")
            ):
                raise ValueError(f"give `{part}_field` or `{part}_template`, not both")
        if self.content_template and (stray := self.given(*keys_of(*_RIVAL_PARTS["content"]))):
            raise ValueError(f"give `content_template` or `{stray[0]}`, not both")
        if stray := sorted(self.chat_template_kwargs.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"`chat_template_kwargs` cannot set `{stray[0]}`; remove it")
        return self
