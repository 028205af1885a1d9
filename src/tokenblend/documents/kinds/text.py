"""A plain text, which is tokenized as it is."""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from tokenblend.documents.kinds.conversation import ConversationKind, is_empty
from tokenblend.documents.kinds.kind import DroppedRecordError, Record, RecordKind, RenderedText, as_text
from tokenblend.documents.records import JSON_MESSAGES, PYTHON_MESSAGES, note_zeros, plain_texts
from tokenblend.documents.tokenizer.engines import TokenizerFiles
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

_PYTHON_LIST = "python_messages"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_EDGE_CHARS = 200


class TextKind(RecordKind):
    """Under `content_type: auto`, a record that holds a list of messages is rendered as a conversation."""

    name = "text"
    parts = ("content",)
    column_names = ("text",)
    beside = ConversationKind.beside
    has_plain_texts = True

    @classmethod
    def key(cls, entry: "Entry") -> None:
        """Add nothing: the options of a text are those that all kinds have."""

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        super().__init__(recipe, tally)
        self._conversations = ConversationKind(recipe, tally)

    def texts_at_once(self, data: bytes) -> list[str] | None:
        field = self.recipe.content_field
        if field is None or self.recipe.json_fields:
            return None
        texts = plain_texts(data, field)
        if not texts:
            return None
        found = _lookalikes(enumerate(texts), self.recipe)
        if any(name == _PYTHON_LIST for name, _, _ in found):
            return None  # those are bad records
        self.tally.lines, self.tally.size_bytes = len(texts), len(data)
        note_zeros(data, self.tally)
        for finding in found:
            self.tally.note(*finding)
        return texts

    def render(self, line: int, record: Record) -> RenderedText:
        [field] = self.recipe.fields
        value = self.value(line, record, field)
        if is_empty(value, self.recipe):
            raise DroppedRecordError("empty")
        if isinstance(value, list) and self.recipe.content_type == "auto":
            return self._conversations.render_list(line, record, field, value)
        text = as_text(field, value)
        note_lookalike(line, [text], self.recipe, self.tally)
        return RenderedText(line, text)

    def columns(self, line: int, record: Record) -> Record:
        return self._conversations.columns(line, record)


def note_lookalike(line: int, texts: Iterable[str], recipe: Recipe, tally: Tally) -> None:
    """Count a record once if one of its texts is a conversation that is stored as text, or rendered already."""
    if found := _lookalikes([(line, text) for text in texts], recipe):
        tally.note(*found[0])


def _lookalikes(texts: Iterable[tuple[int, str]], recipe: Recipe) -> list[tuple[str, int, str]]:
    """Give the finding, line and detail of the texts that are probably not meant to be trained on as they are."""
    found = []
    guesses = recipe.content_type == "auto" and not recipe.compat
    # Every plain text passes here, so most are ruled out by their ends alone.
    suspects = [(line, text) for line, text in texts if text[:1] in "<[{" or ">" in text[-2:]]
    for line, text in suspects:
        if guesses and PYTHON_MESSAGES.match(text):
            found.append((_PYTHON_LIST, line, ""))
        elif guesses and JSON_MESSAGES.match(text):
            found.append(("json_messages", line, ""))
        elif not recipe.parse_special_tokens:
            edges = text if len(text) <= 2 * _EDGE_CHARS else f"{text[:_EDGE_CHARS]} {text[-_EDGE_CHARS:]}"
            special = _special_tokens(TokenizerFiles.at(recipe.tokenizer_folder))
            if tokens := [tag for tag in _TAG.findall(edges) if tag in special]:
                # A text that merely mentions a token has it in mid-sentence.
                starts, ends = edges.lstrip().startswith(tokens[0]), edges.rstrip().endswith(tokens[-1])
                if starts or ends:
                    is_chat = len(tokens) > 2 or (starts and ends and len(tokens) == 2)
                    found.append(("rendered_chat" if is_chat else "spelled_special", line, tokens[0]))
    return found


class _AddedToken(msgspec.Struct):
    content: str
    special: bool


class _Backend(msgspec.Struct):
    added_tokens: list[_AddedToken]


@functools.lru_cache(maxsize=4)
def _special_tokens(files: TokenizerFiles) -> frozenset[str]:
    backend = files.folder.read_if_there(BACKEND)
    added = msgspec.json.decode(backend, type=_Backend).added_tokens if backend else []
    return frozenset(token.content for token in added if token.special)
