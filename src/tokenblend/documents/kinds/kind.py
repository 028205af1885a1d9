"""What every kind of record has to say, and what they share."""

import difflib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.chat.conversations import FUNCTIONS_FIELD, KWARGS_FIELD, system_fields
from tokenblend.documents.chat.messages import parsed_if_json
from tokenblend.documents.chat.template import Span
from tokenblend.documents.record_templates import RecordTemplate, compile_record_template
from tokenblend.documents.records import (
    CONVERSATION_FIELDS,
    JSON_MESSAGES,
    PYTHON_MESSAGES,
    BadRecordError,
    read_records,
    value_at,
)
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

Record = dict[str, Any]


class DroppedRecordError(Exception):
    """A sound record gives no document. The message is the reason under which it is counted."""


class Parts(NamedTuple):
    """What a record says, by role. `dedup: near` compares each part with its like."""

    setting: str = ""
    """The system prompt and the tools."""
    prompt: str = ""
    answer: str = ""
    """A plain text is all answer."""
    rejected: str = ""


@dataclass(slots=True)
class RenderedText:
    """The text that is tokenized for a record. No layout, chat template or tokenizer moves what the methods give."""

    is_chat: ClassVar[bool] = False
    """Whether a chat template made it. If so its special tokens are parsed, and none is added."""
    has_prompt: ClassVar[bool] = False

    line: int
    """Counted from 0 within the segment."""
    text: str
    trained: list[Span] | None = None
    """The characters that the loss covers; None means all."""

    def content(self) -> str:
        """Give what the record says, without a chat template or a separator. Text filters read this."""
        return self.text

    def identity(self) -> str:
        """Give the text whose hash is the document's id."""
        return self.content()

    def prompts(self) -> tuple[str, str]:
        """Give the first question, and the system prompt with all the questions. A text is its own prompt."""
        return self.text, self.text

    def parts(self) -> Parts:
        return Parts(answer=self.text)


def ids_of(texts: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), "<u8")


class RecordKind(ABC):
    """The class describes a kind of record. An instance renders one segment."""

    name: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]
    """Each is named by a source's `PART_field` or `PART_template`. If there are several, the first is the prompt."""
    column_names: ClassVar[tuple[str, ...]]
    """TRL's standard columns for the kind."""
    beside: ClassVar[tuple[str, ...]] = ()
    """Other fields that `render` looks at. The readers of tables deliver only what is asked for."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a source that only some kinds follow, and this one does."""
    has_plain_texts: ClassVar[bool] = False
    has_token_output: ClassVar[bool] = True
    """`Recipe` explains these two."""
    described: ClassVar[str] = "documents"
    """Its records, as a message names them."""

    @classmethod
    def parts_of(cls, entry: "Entry") -> tuple[str, ...]:
        """Give the parts that a source must name. They are all, unless the kind has several layouts."""
        return cls.parts

    @classmethod
    def is_asked_for(cls, entry: "Entry") -> bool:
        return all(map(entry.names_part, cls.parts_of(entry)))

    @classmethod
    def presets(cls, entry: "Entry") -> dict[str, object]:
        """Give the keys of a source that the kind overrules."""
        return {}

    @classmethod
    def key(cls, entry: "Entry") -> list[object] | None:
        """List what a chunk's key needs besides the fields and the options that `store/options.py` has for all."""
        return [cls.name, *(getattr(entry, key) for key in cls.own_keys)]

    @classmethod
    def titles(cls, has_marked_tokens: bool) -> tuple[str, ...]:
        """Name the stretches of a document's mask, for a kind in which that does not say what is trained on."""
        return ()

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        self.recipe, self.tally = recipe, tally
        self.templates = {key: compile_record_template(source, key) for key, source in recipe.record_templates.items()}

    @abstractmethod
    def render(self, line: int, record: Record) -> RenderedText:
        """Render one record, or raise BadRecordError or DroppedRecordError."""

    @abstractmethod
    def columns(self, line: int, record: Record) -> Record:
        """Give a record that `render` accepts in TRL's standard columns, of which TRL makes the same text.

        They hold texts, or messages as the chat template gets them, with any `tools` and `chat_template_kwargs`.
        """

    def texts_at_once(self, data: bytes) -> list[str] | None:
        """Give a plain text for every line, if that needs no look at each record. Otherwise count nothing."""
        return None

    def render_all(self, data: bytes) -> list[RenderedText]:
        """Render a segment record by record."""
        texts, chars = [], 0
        for line, record in read_records(data, self.recipe, self.tally).items():
            try:
                rendered = self.render(line, record)
                if rendered.trained is not None:
                    check_size_of_turns(len(rendered.text))
            except BadRecordError as error:
                self.tally.reject(line, str(error))
                continue
            except DroppedRecordError as reason:
                self.tally.drop(str(reason))
                continue
            texts.append(rendered)
            chars += len(rendered.text)
            if chars > LIMITS.rendered_chars + self.tally.size_bytes // 2:
                raise DataError(
                    f"cannot be rendered: the template makes over {LIMITS.rendered_chars:,} characters of the "
                    "records of one chunk. Look for a loop in it, or shorten the text that it adds to each."
                )
        self.tally.bad.sort(key=lambda bad: bad.line)
        return texts

    def value(self, line: int, record: Record, field: str, may_be_text: bool = False) -> Any:
        """Give the value of one of `recipe.fields`, with messages that are stored as JSON text parsed.

        With `may_be_text`, other text passes even under `content_type: messages`.
        """
        if template := self.templates.get(field):
            self._note_absent_fields(line, record, template)
            value = template.render(record)
        else:
            value = value_at(record, field)
        if not value or not isinstance(value, str) or self.recipe.content_type == "text":
            return value
        return self._messages_or_text(value, record, field, may_be_text)

    def flattened(self, text: str) -> str:
        return text.replace("\n", " ") if self.recipe.flatten_newlines else text

    def _note_absent_fields(self, line: int, record: Record, template: RecordTemplate) -> None:
        for name in template.fields:
            if name in record:
                continue
            if close := _close_name(name, tuple(key for key in record if key not in template.fields)):
                self.tally.note(f"misspelt_field:{name}", line, close)
            else:
                self.tally.note(f"absent_field:{name}", line, template.key)

    def _messages_or_text(self, text: str, record: Record, field: str, may_be_text: bool) -> Any:
        recipe = self.recipe
        is_stated = recipe.content_type == "messages"
        expects_list = is_stated or field in recipe.json_fields
        if (expects_list or not recipe.compat) and PYTHON_MESSAGES.match(text):
            raise BadRecordError(
                f"`{field}` looks like a Python list of messages, not JSON; write it with json.dumps, or set "
                "`content_type: text` to train on it as it is"
            )
        if not expects_list or (is_stated and may_be_text and not JSON_MESSAGES.match(text)):
            return text
        is_wrapped = not recipe.compat and text.lstrip().startswith("{") and JSON_MESSAGES.match(text)
        if not is_stated and not is_wrapped and not text.lstrip().startswith("["):
            if recipe.compat:
                return text
            raise BadRecordError(
                f"`{field}` holds text, in a source of conversations; give texts a source of their own, or set "
                "`content_type: text` to train on every record as text"
            )
        messages = parsed_if_json(text)
        if is_wrapped and isinstance(messages, dict):
            messages = self._unwrapped(messages, record)
        if not isinstance(messages, list):
            raise BadRecordError(f"`{field}` should be a list of messages, but is not a valid JSON list")
        return messages

    def _unwrapped(self, wrapper: Record, record: Record) -> Any:
        """Take the messages out of {"messages": [...]}. Their tools and system prompt become the record's."""
        chat = self.recipe.chat
        for field in (*system_fields(chat), chat.tools_field, FUNCTIONS_FIELD, KWARGS_FIELD):
            if wrapper.get(field):
                record[field] = wrapper[field]
        return next((wrapper[field] for field in CONVERSATION_FIELDS if wrapper.get(field)), None)


def as_text(field: str, value: Any) -> str:
    """Refuse a field's value unless it is a text or null."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    reason = f"`{field}` holds {type(value).__name__}, not text"
    if value and isinstance(value, dict):
        first_name = ascii(next(iter(value)))[1:-1]
        reason += f"; name one of its fields, such as `{field}.{first_name}`"
    raise BadRecordError(reason)


def check_size_of_turns(chars: int) -> None:
    if chars > LIMITS.conversation_chars:
        raise BadRecordError(
            f"its turns have over {LIMITS.conversation_chars:,} characters; split it into shorter records"
        )


@functools.lru_cache(maxsize=256)
def _close_name(name: str, others: tuple[str, ...]) -> str | None:
    matches = difflib.get_close_matches(name, others, cutoff=0.8)
    return matches[0] if matches else None
