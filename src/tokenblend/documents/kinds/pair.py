"""A prompt and its response: joined as plain text, or put through the chat template."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from tokenblend.documents.chat.conversations import Adapted, system_fields
from tokenblend.documents.chat.dialect import think_block
from tokenblend.documents.chat.messages import REASONING_KEYS
from tokenblend.documents.kinds.conversation import ConversationKind
from tokenblend.documents.kinds.kind import DroppedRecordError, Record, RecordKind, RenderedText, as_text
from tokenblend.documents.kinds.text import note_lookalike
from tokenblend.documents.prompt_parts import (
    OPTION_FIELDS,
    PROMPT_PARTS,
    SYSTEM_FIELDS,
    are_options_left_out,
    is_left_out,
    option_columns,
    part_shape,
)
from tokenblend.documents.records import JSON_MESSAGES, is_message, leaves
from tokenblend.store.chunks import Tally
from tokenblend.store.options import TURNS_VERSION, Recipe

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

_OPTION_FIELDS = frozenset(OPTION_FIELDS)
_MOST_SWITCH_CHARS = 16
"""A single word so short under `reasoning` is a setting, such as "on" or "high"."""


@dataclass(slots=True, kw_only=True)
class RenderedPair(RenderedText):
    """A pair that is joined as plain text."""

    has_prompt: ClassVar[bool] = True

    prompt: str
    answer: str
    """The response with its reasoning, even if `text` leaves that out."""

    def content(self) -> str:
        return f"{self.prompt}\n{self.answer}" if self.prompt else self.answer

    def prompts(self) -> tuple[str, str]:
        question = self.prompt.strip() or self.content()
        return question, question


class PairKind(RecordKind):
    name = "pair"
    parts = ("prompt", "response")
    column_names = ("prompt", "completion")
    beside = (*PROMPT_PARTS, *OPTION_FIELDS, *REASONING_KEYS)
    own_keys = ("prompt_format", "separator")

    @classmethod
    def key(cls, entry: "Entry") -> list[object]:
        strips = entry.reasoning_content == "strip"
        return [TURNS_VERSION, entry.prompt_format, entry.separator, entry.loss_mask, strips, entry.system_field]

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        super().__init__(recipe, tally)
        self._conversations = ConversationKind(recipe, tally)
        self._system_fields = system_fields(recipe.chat)
        read = {field.split(".")[0] for field in recipe.read_fields}
        unwatched = set(SYSTEM_FIELDS) - set(self._system_fields)
        self._prompt_parts = frozenset(PROMPT_PARTS) - read - unwatched
        takes_reasoning = not recipe.compat and "response_template" not in self.templates
        self._reasoning_keys = [key for key in REASONING_KEYS if key not in read] if takes_reasoning else []

    def render(self, line: int, record: Record) -> RenderedText:
        prompt, response = self._sides(line, record)
        is_chat = self._is_chat(prompt, response)
        if "prompt_template" not in self.templates:
            self._note_unread(line, record, prompt, response, is_chat)
        texts = [side for side in (prompt, response) if isinstance(side, str)]
        if is_chat:
            if self.recipe.content_type == "auto" and any(map(JSON_MESSAGES.match, texts)):
                self.tally.note("json_messages", line)
            return self._conversations.render_messages(line, self._adapted(record, prompt, response))
        note_lookalike(line, texts, self.recipe, self.tally)
        return self._as_plain_text(line, record, prompt, response)

    def columns(self, line: int, record: Record) -> Record:
        prompt, response = self._sides(line, record)
        if not self._is_chat(prompt, response):
            text = self._as_plain_text(line, record, prompt, response).text
            text = text.replace("\n", " ") if self.recipe.flatten_newlines else text
            start = len(prompt + self.recipe.separator) if prompt else 0  # TRL puts nothing between the two
            return {"prompt": text[:start], "completion": text[start:]}
        adapted = self._adapted(record, prompt, response)
        start = adapted.first_answer
        return self._conversations.chat_columns(adapted, prompt=slice(start), completion=slice(start, None))

    def _sides(self, line: int, record: Record) -> tuple[Any, Any]:
        prompt, response = (
            _text_or_messages(field, self.value(line, record, field, may_be_text=True)) for field in self.recipe.fields
        )
        if not response:
            raise DroppedRecordError("empty")
        return prompt, response

    def _is_chat(self, *sides: Any) -> bool:
        return self.recipe.prompt_format == "chat" or not all(isinstance(side, str) for side in sides)

    def _as_plain_text(self, line: int, record: Record, prompt: str, response: str) -> RenderedPair:
        recipe, reasoning = self.recipe, self._reasoning(record, response)
        answer = think_block(reasoning) + response if reasoning else response
        shown = response if recipe.chat.reasoning_content == "strip" else answer
        text = f"{prompt}{recipe.separator}{shown}" if prompt else shown
        trained = [(len(text) - len(shown), len(text))] if recipe.loss_mask else None
        return RenderedPair(line, text, trained, prompt=prompt, answer=answer)

    def _adapted(self, record: Record, prompt: Any, response: Any) -> Adapted:
        asked, answered = _as_messages(prompt, "user"), _as_messages(response, "assistant")
        if isinstance(prompt, str) and answered[0].get("role", answered[0].get("from")) in ("system", "user", "human"):
            asked = []  # preference data repeats the prompt at the start of each answer
        elif answered[: len(asked)] == asked:
            answered = answered[len(asked) :]
        last, reasoning = answered[-1] if answered else None, self._reasoning(record, response)
        if reasoning and isinstance(last, dict) and not any(map(last.get, REASONING_KEYS)):
            answered = [*answered[:-1], last | {"reasoning_content": reasoning}]
        if isinstance(prompt, str):
            return self._conversations.adapt(record, asked + answered)
        return self._conversations.adapt(record, answered, context=asked)

    def _reasoning(self, record: Record, response: Any) -> str:
        """Give the reasoning that lies beside the response, unless the response has some already."""
        thoughts = [thought for thought in map(record.get, self._reasoning_keys) if _is_thought(thought)]
        if not thoughts:
            return ""
        said = "\n".join(leaves([response]))
        if "</think>" in said:
            return ""
        return "\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip() not in said))

    def _note_unread(self, line: int, record: Record, prompt: Any, response: Any, is_chat: bool) -> None:
        """Note the fields that belong to the prompt, and that it leaves out."""
        fields = self._prompt_parts.intersection(record).difference(self._system_fields if is_chat else ())
        options = [] if _OPTION_FIELDS.isdisjoint(record) else option_columns(record, self.recipe.read_fields)
        if not fields and not options:
            return
        said = "\n".join(leaves([prompt, None if isinstance(response, str) else response]))
        shapes = {}
        for field in sorted(fields):
            # A CSV column matches in any case, so it comes under both spellings.
            is_copy = field != field.lower() and record.get(field.lower()) == record[field]
            if not is_copy and is_left_out(field, record[field], said, response):
                shapes[field] = part_shape(field, record[field])
        if options and are_options_left_out([record[field] for field in options], said, response):
            shapes |= dict.fromkeys(options, "numbered" if str(response).isdigit() else "lettered")
        for field, shape in shapes.items():
            finding = f"unread_field:{field}:{shape}" if isinstance(prompt, str) else f"unread_beside_turns:{field}"
            self.tally.note(finding, line, self.recipe.fields[0])


def _text_or_messages(field: str, value: Any) -> Any:
    """Give one side of a pair as a text, a message or a list of messages. A number counts as a text."""
    first = value[0] if isinstance(value, list) and value else value
    if value == [] or is_message(first):
        return value
    return str(value) if type(value) in (int, float) else as_text(field, value)


def _as_messages(side: Any, role: str) -> list[Any]:
    if isinstance(side, str):
        return [{"role": role, "content": side}]
    return side if isinstance(side, list) else [side]


def _is_thought(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and (len(value.split()) > 1 or len(value.strip()) > _MOST_SWITCH_CHARS)
