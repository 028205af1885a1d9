"""From records to the texts that get tokenized: plain text, a rendered conversation, or prompt and response."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tokenblend.chunks import Tally
from tokenblend.encoding.chat import Span, template_for
from tokenblend.encoding.messages import parsed_if_json, tidy_messages, tidy_tools
from tokenblend.encoding.recipe import Recipe
from tokenblend.encoding.records import BadRecordError, pick

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
"""A string in one of these is read as JSON, since that is how CSV and some Parquet files hold a list."""


@dataclass(frozen=True, slots=True)
class Draft:
    text: str
    is_chat: bool = False
    trained: list[Span] | None = None
    """The characters that the loss covers; None means all."""


class Drafter:
    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        self.recipe, self.tally = recipe, tally
        self.saw_chat = False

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
        if field in CONVERSATION_FIELDS and isinstance(value, str) and value.lstrip().startswith("["):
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
        prompt, response = (_text(field, pick(record, field)) for field in recipe.fields)
        if not response:
            return None
        if recipe.prompt_format == "chat":
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            return self._conversation(turns, record)
        text = f"{prompt}{recipe.separator}{response}" if prompt else response
        return Draft(text, trained=[(len(text) - len(response), len(text))] if recipe.loss_mask else None)

    def _conversation(self, written: list[Any], record: dict[str, Any]) -> Draft:
        self.saw_chat = True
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
