"""Refuses keys that their source would ignore, since its data would then not be what the blend file says."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tokenblend.documents.kinds import RECORD_KINDS
from tokenblend.errors import BlendFileError, TokenblendError
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.extensions import extension_of
from tokenblend.sources.read_loop import layout_of
from tokenblend.spec.checked import Spec
from tokenblend.spec.source_options import PART_KEYS, SourceOptions
from tokenblend.spec.tree import Source


@dataclass(frozen=True)
class _Input:
    """What is known of a source's input. What is not known yet counts as possible."""

    resolved: ResolvedSource
    has_chat: bool | None

    @property
    def is_tokens(self) -> bool:
        return self.resolved.recipe.shard_format is not None

    def kind_follows(self, key: str) -> bool:
        return key in RECORD_KINDS[self.resolved.recipe.kind].own_keys

    @property
    def may_have_chat(self) -> bool:
        return not self.is_tokens and self.has_chat is not False

    def may_have_format(self, *formats: str) -> bool:
        return self._formats is None or not self._formats.isdisjoint(formats)

    @functools.cached_property
    def _formats(self) -> set[str] | None:
        listings = filter(None, (self.resolved.listing, self.resolved.valid_listing))
        by_extension = {extension_of(file.name): file for listing in listings for file in listing.files}
        with contextlib.suppress(TokenblendError, OSError):  # the source's own step reports it
            return {layout_of(file, self.resolved.reading).format for file in by_extension.values()}
        return None


class _Rule(NamedTuple):
    keys: tuple[str, ...]
    applies_to: Callable[[_Input], bool]
    advice: str
    """It follows "the key is for"."""


_RULES = (
    _Rule(
        ("text_unit",),
        lambda found: found.may_have_format("text"),
        "plain text files, and here a record is a document. If the files are plain text, add `format: text`",
    ),
    _Rule(("quoted",), lambda found: found.may_have_format("csv", "tsv"), "CSV and TSV. If they are, set `format`"),
    _Rule(
        ("encoding",),
        lambda found: found.may_have_format("text", "jsonl", "json", "csv", "tsv"),
        "text files, and these are binary",
    ),
    _Rule(
        (*PART_KEYS, "content_type", "parse_special_tokens", "flatten_newlines"),
        lambda found: not found.is_tokens,
        "text, and token shards hold none",
    ),
    _Rule(
        ("add_bos", "append_eod"),
        lambda found: found.resolved.recipe.shard_format != "megatron",
        "text, and Megatron's documents are taken as they are",
    ),
    _Rule(
        ("add_bos", "flatten_newlines"),
        lambda found: not found.has_chat,
        "plain text. A conversation is as its template renders it, so set `chat_template`",
    ),
    _Rule(
        ("separator",),
        lambda found: found.kind_follows("separator") and not found.has_chat,
        "a prompt and a response that are joined as plain text",
    ),
    _Rule(
        ("prompt_format",),
        lambda found: found.kind_follows("prompt_format") or found.may_have_chat,
        "prompts with responses. Name them with `prompt_field` and `response_field`",
    ),
    _Rule(
        ("chat_template", "chat_template_kwargs", "tools_field", "system_field"),
        lambda found: found.may_have_chat,
        "conversations, and the source has none. Name their field with `content_field`, or for prompts with responses "
        "add `prompt_format: chat`",
    ),
)

_NEVER_IDLE = ("text_unit",)
"""Other keys are harmless defaults when a source inherits them. These must apply to one at least."""


def refuse_ignored_keys(spec: Spec, sources: Mapping[str, ResolvedSource], has_chat: Mapping[str, bool]) -> None:
    """Check the sources that have been listed. `has_chat` has those that have been tokenized too."""
    inputs = {name: _Input(resolved, has_chat.get(name)) for name, resolved in sources.items()}
    for rule in _RULES:
        for key in rule.keys:
            setting = [source for source in spec.whole_tree.leaves() if _sets(source, key)]
            checked = [source for source in setting if key in source.own_keys or key in _NEVER_IDLE]
            listed = [source for source in checked if source.name in inputs]
            ignoring = [source for source in listed if not rule.applies_to(inputs[source.name])]
            for source in ignoring:
                if key in source.own_keys or len(ignoring) == len(setting):
                    raise BlendFileError(
                        f"{source.name}: `{key}` would be ignored. It is for {rule.advice}. Otherwise remove `{key}`."
                    )


def _sets(source: Source, key: str) -> bool:
    """Tell whether a key asks for anything but its default. An empty `system_field` only turns something off."""
    value = getattr(source.entry, key)
    return value not in ([], "utf-8", SourceOptions.model_fields[key].get_default(call_default_factory=True))
