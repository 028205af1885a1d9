"""From a segment's bytes to the texts that get tokenized: plain text, a conversation, or prompt and response."""

import json
from dataclasses import dataclass
from typing import Any

from tokenblend.documents.bad_bytes import note_zeros
from tokenblend.documents.chat import Span
from tokenblend.documents.conversations import SYSTEM_FIELDS, ConversationRenderer
from tokenblend.documents.lookalikes import (
    CONVERSATION_FIELDS,
    JSON_MESSAGES,
    PYTHON_MESSAGES,
    holds_conversations,
    note_lookalikes,
)
from tokenblend.documents.messages import Message, parsed_if_json
from tokenblend.documents.record_templates import compile_record_template
from tokenblend.documents.records import BadRecordError, is_message, parse_records, pick, plain_texts, split_lines
from tokenblend.errors import DataError
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

PROMPT_PARTS = (*SYSTEM_FIELDS, "history", "instruction", "context", "input")
"""Fields that belong to the prompt in the usual layouts of prompt and response."""
_MOST_TURN_CHARS = 8 << 20
"""Of a conversation, or of a pair with a loss mask. Rendering and masking take many times their size."""
_MOST_RENDERED_CHARS = 96 << 20
"""Of all the records of a segment, or of a block of a large one."""


@dataclass(slots=True)
class Draft:
    line: int
    """Counted from 0 within the segment."""
    text: str
    messages: list[Message] | None = None
    """The conversation that `text` is the rendering of."""
    trained: list[Span] | None = None
    """The characters that the loss covers; None means all."""
    record: dict[str, Any] | None = None
    """What a conversation or a pair was made of."""

    @property
    def is_chat(self) -> bool:
        return self.messages is not None


def draft_segment(data: bytes, recipe: Recipe, tally: Tally) -> list[Draft]:
    """Give each record's line and its text or conversation, without tokenizing. The other lines go into `tally`."""
    if (texts := only_texts(data, recipe, tally)) is not None:
        return [Draft(line, text) for line, text in enumerate(texts)]
    return draft_records(data, recipe, tally)


def only_texts(data: bytes, recipe: Recipe, tally: Tally) -> list[str] | None:
    """Read the common case at full speed: a text on every line. Otherwise None, and `tally` is untouched."""
    field, *others = recipe.fields
    texts = None if others or recipe.record_templates else plain_texts(data, field)
    if not texts or holds_conversations(recipe, field, texts):
        return None
    tally.lines, tally.size_bytes = len(texts), len(data)
    note_zeros(data, tally)
    note_lookalikes(enumerate(texts), recipe, tally)
    return texts


def draft_records(data: bytes, recipe: Recipe, tally: Tally) -> list[Draft]:
    """Read a segment record by record."""
    tally.lines, tally.size_bytes = len(lines := split_lines(data)), len(data)
    note_zeros(data, tally)
    required = tuple(field for field in recipe.fields if field not in recipe.record_templates)
    records = parse_records(
        lines, data.endswith(b"\n"), required, tally, takes_bare=len(recipe.fields) == len(required) == 1
    )
    drafts = _Drafter(recipe, tally, records).drafts()
    note_lookalikes(((draft.line, draft.text) for draft in drafts if not draft.is_chat), recipe, tally)
    return drafts


class _Drafter:
    def __init__(self, recipe: Recipe, tally: Tally, records: dict[int, Any]) -> None:
        self.recipe, self.tally, self.records = recipe, tally, records
        self.renderer = ConversationRenderer(recipe)
        self.templates = {key: compile_record_template(source, key) for key, source in recipe.record_templates.items()}
        self.json_fields = set()
        for field in recipe.fields:
            texts = [text for record in records.values() if isinstance(text := pick(record, field), str) and text]
            if holds_conversations(recipe, field, texts):
                self.json_fields.add(field)
        is_read = {*recipe.read_fields, *(SYSTEM_FIELDS if recipe.prompt_format == "chat" else ())}
        watches = len(recipe.fields) == 2 and "prompt_template" not in self.templates
        self.unread = [field for field in PROMPT_PARTS if watches and field not in is_read]

    def drafts(self) -> list[Draft]:
        drafts, chars = [], 0
        for line, record in self.records.items():
            try:
                draft = self._pair(line, record) if len(self.recipe.fields) == 2 else self._single(line, record)
                if isinstance(draft, Draft) and draft.trained is not None:
                    _check_turns(len(draft.text))
            except BadRecordError as error:
                self.tally.reject(line, str(error))
                continue
            if isinstance(draft, str):
                self.tally.drop(draft)
            else:
                draft.record = record if draft.is_chat or len(self.recipe.fields) == 2 else None
                drafts.append(draft)
                if (chars := chars + len(draft.text)) > _MOST_RENDERED_CHARS + self.tally.size_bytes // 2:
                    raise DataError(
                        f"cannot be rendered: the template makes over {_MOST_RENDERED_CHARS:,} characters of the "
                        "records of one chunk. Look for a loop in it, or shorten the text that it adds to each."
                    )
        self.tally.bad.sort(key=lambda bad: bad.line)
        return drafts

    def _value(self, line: int, record: dict[str, Any], field: str) -> Any:
        if template := self.templates.get(field):
            for name in template.fields:
                if name not in record:
                    self.tally.note(f"absent_field:{name}", line, field)
        value = template.render(record) if template else pick(record, field)
        if not value or not isinstance(value, str):
            return value
        stated, named = self.recipe.content_type == "messages", field in CONVERSATION_FIELDS
        if field not in self.json_fields or not (
            JSON_MESSAGES.match(value)
            or (stated and len(self.recipe.fields) == 1)
            or ((stated or named) and value.lstrip().startswith("["))
        ):
            return value
        if PYTHON_MESSAGES.match(value):
            raise BadRecordError(f"`{field}` looks like a Python list of messages, not JSON; write it with json.dumps")
        if not isinstance(messages := parsed_if_json(value), list):
            raise BadRecordError(f"`{field}` should be a list of messages, but is not a valid JSON list")
        if not stated and not named:
            self.tally.note("guessed_messages", line, field)
        return messages

    def _single(self, line: int, record: dict[str, Any]) -> Draft | str:
        """Make the record's draft, or give the reason for dropping it."""
        [field] = self.recipe.fields
        value = self._value(line, record, field)
        if value is None or value == [] or (value == "" and not self.recipe.keep_empty):
            return "empty"
        if not isinstance(value, list) or self.recipe.content_type == "text":
            return Draft(line, _text(field, value))
        if all(isinstance(item, str) and not item.lstrip().startswith("{") for item in value):
            if self.recipe.content_type != "messages":
                raise BadRecordError(
                    f"`{field}` is a list of texts; set `content_type: messages` if user and assistant take turns in "
                    f"it, or join them with `content_template: \"{{{{ {field} | join(' ') }}}}\"`"
                )
            value = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(value)]
        return self._conversation(line, value, record)

    def _pair(self, line: int, record: dict[str, Any]) -> Draft | str:
        recipe = self.recipe
        values = [self._value(line, record, field) for field in recipe.fields]
        prompt, response = (
            value if _is_messages(value) else _text(field, str(value) if type(value) in (int, float) else value)
            for field, value in zip(recipe.fields, values, strict=True)
        )
        if not response:
            return "empty"
        is_chat = recipe.prompt_format == "chat" or not isinstance(prompt, str) or not isinstance(response, str)
        self._note_unread(line, record, prompt, is_chat)
        if is_chat:
            asked, answered = _as_messages(prompt, "user"), _as_messages(response, "assistant")
            if (
                isinstance(prompt, str)
                and isinstance(answered[0], dict)
                and answered[0].get("role") in ("system", "user")
            ):
                asked = []  # preference data repeats the prompt at the start of each answer
            elif answered[: len(asked)] == asked:
                answered = answered[len(asked) :]
            if isinstance(prompt, str):
                return self._conversation(line, asked + answered, record)
            return self._conversation(line, answered, record, asked)
        text = f"{prompt}{recipe.separator}{response}" if prompt else response
        return Draft(line, text, trained=[(len(text) - len(response), len(text))] if recipe.loss_mask else None)

    def _note_unread(self, line: int, record: dict[str, Any], prompt: Any, is_chat: bool) -> None:
        for field in self.unread:
            value = record.get(field)
            if not value or (is_chat and field in SYSTEM_FIELDS) or not isinstance(value, str | list):
                continue
            if not (isinstance(value, str) and value.strip() in str(prompt)):
                kind = f"unread_field:{field}"
                self.tally.note(kind, line, "" if kind in self.tally.findings else self._unread_detail(is_chat))

    def _unread_detail(self, is_chat: bool) -> str:
        """List the prompt's field, and then every unread one that this segment uses."""
        unread = [field for field in self.unread if not (is_chat and field in SYSTEM_FIELDS)]
        used = [field for field in unread if any(record.get(field) for record in self.records.values())]
        return json.dumps([self.recipe.fields[0], *used])

    def _conversation(
        self, line: int, written: list[Any], record: dict[str, Any], context: list[Any] | None = None
    ) -> Draft | str:
        self.tally.has_chat = True
        if self.tally.size_bytes > _MOST_TURN_CHARS:
            _check_turns(len(str([written, context])))
        rendering = self.renderer.render(written, record, context)
        is_dropped = rendering.is_incomplete and self.recipe.chat.unrendered == "drop"
        for kind, detail in rendering.findings.items():
            if kind.startswith("lost_"):
                self.tally.note(kind if is_dropped else f"{kind}:kept", line, detail)
            elif not is_dropped:
                self.tally.note(kind, line, detail)
        return "not_rendered" if is_dropped else Draft(line, rendering.text, rendering.messages, rendering.trained)


def _check_turns(chars: int) -> None:
    if chars > _MOST_TURN_CHARS:
        raise BadRecordError(f"its turns have over {_MOST_TURN_CHARS:,} characters; split it into shorter records")


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return value == [] or is_message(first)


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return value if isinstance(value, list) else [value]


def _text(field: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value or ""
    inner = (
        f"; name one of its fields, such as `{field}.{ascii(next(iter(value)))[1:-1]}`"
        if value and isinstance(value, dict)
        else ""
    )
    raise BadRecordError(f"`{field}` holds {type(value).__name__}, not text{inner}")
