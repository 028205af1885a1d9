"""From records to the texts that get tokenized: plain text, a rendered conversation, or prompt and response."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenblend.documents.chat import Span, template_for
from tokenblend.documents.messages import parsed_if_json, tidy_messages, tidy_tools
from tokenblend.documents.records import BadRecordError, pick
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"')


def is_conversation_as_text(field: str, value: str) -> bool:
    """CSV and some Parquet files can hold a list only as JSON text. A field named `text` is always text."""
    if field in _CONVERSATION_FIELDS:
        return value.lstrip().startswith("[")
    return field != "text" and bool(_MESSAGES_AS_TEXT.match(value))


@dataclass(frozen=True, slots=True)
class Draft:
    text: str
    is_chat: bool = False
    trained: list[Span] | None = None
    """The characters that the loss covers; None means all."""


class Drafter:
    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        self.recipe, self.tally = recipe, tally

    def drafts(self, records: dict[int, Any]) -> list[Draft]:
        drafts = []
        for line, record in records.items():
            try:
                draft = self._draft(record)
            except BadRecordError as error:
                self.tally.reject(line, str(error))
                continue
            if draft is None:
                self.tally.drop("empty")
            else:
                drafts.append(draft)
        self.tally.bad.sort(key=lambda bad: bad.line)
        return drafts

    def _draft(self, record: dict[str, Any]) -> Draft | None:
        if len(self.recipe.fields) == 2:
            return self._pair(record)
        [field] = self.recipe.fields
        value = pick(record, field)
        if isinstance(value, str) and is_conversation_as_text(field, value):
            value = parsed_if_json(value)
            if not isinstance(value, list):
                raise BadRecordError(f"`{field}` starts like a list of messages, but is not valid JSON")
        if value is None or value == [] or (value == "" and not self.recipe.keep_empty):
            return None
        if isinstance(value, list):
            return self._conversation(value, record)
        return Draft(_text(field, value))

    def _pair(self, record: dict[str, Any]) -> Draft | None:
        recipe = self.recipe
        values = {field: pick(record, field) for field in recipe.fields}
        texts = {field: str(value) if type(value) in (int, float) else value for field, value in values.items()}
        prompt, response = (_text(field, texts[field]) for field in recipe.fields)
        if not response:
            return None
        if recipe.prompt_format == "chat":
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            return self._conversation(turns, record)
        text = f"{prompt}{recipe.separator}{response}" if prompt else response
        return Draft(text, trained=[(len(text) - len(response), len(text))] if recipe.loss_mask else None)

    def _conversation(self, written: list[Any], record: dict[str, Any]) -> Draft:
        self.tally.has_chat = True
        chat = self.recipe.chat
        messages = tidy_messages(written, chat.reasoning_content)
        tools = pick(record, chat.tools_field)
        tools = None if tools is msgspec.UNSET else tidy_tools(tools)
        template = template_for(chat, tools is not None)
        text = template.render(messages, tools)
        return Draft(text, True, template.assistant_spans(messages, tools, text) if self.recipe.loss_mask else None)


def _text(field: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    inner = (
        f"; name one of its fields, such as `{field}.{ascii(next(iter(value)))[1:-1]}`"
        if value and isinstance(value, dict)
        else ""
    )
    raise BadRecordError(f"`{field}` holds {type(value).__name__}, not text{inner}")
