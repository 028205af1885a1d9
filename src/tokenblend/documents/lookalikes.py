"""Tells texts from conversations that are stored as text, and notices texts that look like something else."""

import functools
import re
from collections.abc import Iterable

import msgspec

from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND
from tokenblend.tokenizer.engines import TokenizerFiles

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"')
PYTHON_MESSAGES = re.compile(r"\s*\[\s*\{\s*'(role|from|content)'")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_EDGE_CHARS = 200


class _AddedToken(msgspec.Struct):
    content: str
    special: bool


class _Backend(msgspec.Struct):
    added_tokens: list[_AddedToken]


def holds_conversations(recipe: Recipe, field: str, texts: list[str]) -> bool:
    """Say whether a segment's texts are JSON lists of messages: CSV can hold a list in no other way."""
    if recipe.content_type != "auto":
        return recipe.content_type == "messages"
    if field == "text":
        return False
    if field in CONVERSATION_FIELDS:
        return any(text.lstrip().startswith("[") for text in texts)
    return 2 * sum(1 for text in texts if JSON_MESSAGES.match(text)) > len(texts)


def note_lookalikes(texts: Iterable[tuple[int, str]], recipe: Recipe, tally: Tally) -> None:
    """Note the texts, given by line, that are probably not meant to be trained on as they are."""
    for line, text in [one for one in texts if one[1][:1] in "<[" or ">" in one[1][-2:]]:
        if PYTHON_MESSAGES.match(text) and recipe.content_type == "auto":
            tally.note("python_messages", line)
        elif JSON_MESSAGES.match(text) and recipe.content_type == "auto":
            tally.note("json_messages", line)
        elif not recipe.parse_special_tokens and (tags := _TAG.findall(text[:_EDGE_CHARS] + text[-_EDGE_CHARS:])):
            special = _special_tokens(TokenizerFiles.at(recipe.tokenizer_folder))
            if token := next((tag for tag in tags if tag in special), None):
                tally.note("spelled_special", line, token)


@functools.lru_cache(maxsize=4)
def _special_tokens(files: TokenizerFiles) -> frozenset[str]:
    backend = files.folder.read_if_there(BACKEND)
    added = msgspec.json.decode(backend, type=_Backend).added_tokens if backend else []
    return frozenset(token.content for token in added if token.special)
