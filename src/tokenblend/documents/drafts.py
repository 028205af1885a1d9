"""From a segment's bytes to the texts that get tokenized: plain text, a conversation, or prompt and response."""

import difflib
import functools
from dataclasses import dataclass
from typing import Any

from tokenblend.documents.bad_bytes import note_zeros
from tokenblend.documents.chat.conversations import FUNCTIONS_FIELD, KWARGS_FIELD, ConversationRenderer, system_fields
from tokenblend.documents.chat.dialect import think_block
from tokenblend.documents.chat.messages import REASONING_KEYS, Conversation, Message, parsed_if_json
from tokenblend.documents.chat.template import Span
from tokenblend.documents.findings import KEPT
from tokenblend.documents.lookalikes import CONVERSATION_FIELDS, JSON_MESSAGES, PYTHON_LIST, PYTHON_MESSAGES, lookalikes
from tokenblend.documents.option_columns import OPTION_FIELDS, option_columns
from tokenblend.documents.prompt_parts import PROMPT_PARTS, SYSTEM_FIELDS, are_options_left_out, is_left_out, part_shape
from tokenblend.documents.record_templates import compile_record_template
from tokenblend.documents.records import (
    BadRecordError,
    is_message,
    leaves,
    parse_records,
    pick,
    plain_texts,
    split_lines,
)
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

CHOSEN_FIELD = "chosen"
"""Where preference data keeps the answer that ends its conversation."""
_OPTION_FIELDS = frozenset(OPTION_FIELDS)
_MOST_SWITCH_CHARS = 16
"""A single word so short under `reasoning` is a setting, such as "on" or "high"."""


@dataclass(slots=True)
class Draft:
    line: int
    """Counted from 0 within the segment."""
    text: str
    messages: list[Message] | None = None
    """The conversation that `text` is the rendering of."""
    trained: list[Span] | None = None
    """The characters that the loss covers; None means all."""
    conversation: Conversation | None = None
    """What a conversation or a pair says, whatever its layout and its template."""

    @property
    def is_chat(self) -> bool:
        return self.messages is not None


def only_texts(data: bytes, recipe: Recipe, tally: Tally) -> list[str] | None:
    """Read the common case at full speed: a text on every line. Otherwise None, and `tally` is untouched."""
    field, *others = recipe.fields
    holds_text = not (others or recipe.record_templates or recipe.json_fields or recipe.content_type == "messages")
    texts = plain_texts(data, field) if holds_text else None
    if not texts:
        return None
    found = lookalikes(enumerate(texts), recipe)
    if any(kind == PYTHON_LIST for kind, _, _ in found):
        return None
    tally.lines, tally.size_bytes = len(texts), len(data)
    note_zeros(data, tally)
    for finding in found:
        tally.note(*finding)
    return texts


def draft_records(data: bytes, recipe: Recipe, tally: Tally) -> list[Draft]:
    """Read a segment record by record."""
    tally.lines, tally.size_bytes = len(lines := split_lines(data)), len(data)
    note_zeros(data, tally)
    required = tuple(field for field in recipe.fields if field not in recipe.record_templates)
    records = parse_records(
        lines, data.endswith(b"\n"), required, tally, takes_bare=len(recipe.fields) == len(required) == 1
    )
    return _Drafter(recipe, tally, records).drafts()


class _Drafter:
    def __init__(self, recipe: Recipe, tally: Tally, records: dict[int, Any]) -> None:
        self.recipe, self.tally, self.records = recipe, tally, records
        self.renderer = ConversationRenderer(recipe)
        self.templates = {key: compile_record_template(source, key) for key, source in recipe.record_templates.items()}
        is_read = {field.split(".")[0] for field in recipe.read_fields}
        self.system_fields = system_fields(recipe.chat)
        unwatched = set(SYSTEM_FIELDS) - set(self.system_fields)
        self.prompt_parts = frozenset(PROMPT_PARTS) - is_read - unwatched
        takes_reasoning = not recipe.compat and "response_template" not in self.templates
        self.reasoning_keys = [key for key in REASONING_KEYS if takes_reasoning and key not in is_read]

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
                drafts.append(draft)
                if (chars := chars + len(draft.text)) > LIMITS.rendered_chars + self.tally.size_bytes // 2:
                    raise DataError(
                        f"cannot be rendered: the template makes over {LIMITS.rendered_chars:,} characters of the "
                        "records of one chunk. Look for a loop in it, or shorten the text that it adds to each."
                    )
        self.tally.bad.sort(key=lambda bad: bad.line)
        return drafts

    def _value(self, line: int, record: dict[str, Any], field: str) -> Any:
        if template := self.templates.get(field):
            for name in template.fields:
                if name not in record:
                    close = _close_name(name, tuple(key for key in record if key not in template.fields))
                    self.tally.note(f"misspelt_field:{name}" if close else f"absent_field:{name}", line, close or field)
        value = template.render(record) if template else pick(record, field)
        if not value or not isinstance(value, str) or self.recipe.content_type == "text":
            return value
        recipe, is_stated = self.recipe, self.recipe.content_type == "messages"
        expects_list = is_stated or field in recipe.json_fields
        if (expects_list or not recipe.compat) and PYTHON_MESSAGES.match(value):
            raise BadRecordError(
                f"`{field}` looks like a Python list of messages, not JSON; write it with json.dumps, or set "
                "`content_type: text` to train on it as it is"
            )
        if not expects_list:
            return value
        if is_stated and len(recipe.fields) == 2 and not JSON_MESSAGES.match(value):
            return value  # one side of a pair may be a text
        is_wrapped = not recipe.compat and value.lstrip().startswith("{") and JSON_MESSAGES.match(value)
        if not is_stated and not is_wrapped and not value.lstrip().startswith("["):
            if recipe.compat:
                return value
            raise BadRecordError(
                f"`{field}` holds text, in a source of conversations; give texts a source of their own, or set "
                "`content_type: text` to train on every record as text"
            )
        messages = parsed_if_json(value)
        if is_wrapped and isinstance(messages, dict):
            messages = self._unwrapped(messages, record)
        if not isinstance(messages, list):
            raise BadRecordError(f"`{field}` should be a list of messages, but is not a valid JSON list")
        return messages

    def _unwrapped(self, wrapper: dict[str, Any], record: dict[str, Any]) -> Any:
        """Take the messages out of {"messages": [...]}. Their tools and system prompt become the record's."""
        for field in (*self.system_fields, self.recipe.chat.tools_field, FUNCTIONS_FIELD, KWARGS_FIELD):
            if wrapper.get(field):
                record[field] = wrapper[field]
        return next(filter(None, map(wrapper.get, CONVERSATION_FIELDS)), None)

    def _note_lookalikes(self, line: int, *texts: str) -> None:
        found = lookalikes([(line, text) for text in texts], self.recipe)
        for kind, _, detail in found[:1]:
            self.tally.note(kind, line, detail)

    def _single(self, line: int, record: dict[str, Any]) -> Draft | str:
        """Make the record's draft, or give the reason for dropping it."""
        [field] = self.recipe.fields
        value = self._value(line, record, field)
        if value is None or value == [] or (value == "" and not self.recipe.keep_empty):
            return "empty"
        if not isinstance(value, list) or self.recipe.content_type == "text":
            text = _text(field, value)
            self._note_lookalikes(line, text)
            return Draft(line, text)
        if all(isinstance(item, str) and not item.lstrip().startswith("{") for item in value):
            if self.recipe.content_type != "messages":
                raise BadRecordError(
                    f"`{field}` is a list of texts; set `content_type: messages` if user and assistant take turns in "
                    f"it, or join them with `content_template: \"{{{{ {field} | join(' ') }}}}\"`"
                )
            value = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(value)]
        draft = self._conversation(line, value, record)
        is_unanswered = isinstance(draft, Draft) and draft.messages and draft.messages[-1]["role"] != "assistant"
        if is_unanswered and field not in (CHOSEN_FIELD, *self.templates) and record.get(CHOSEN_FIELD):
            self.tally.note(f"unread_response:{CHOSEN_FIELD}", line, field)
        return draft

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
        if "prompt_template" not in self.templates:
            self._note_unread(line, record, prompt, response, is_chat)
        reasoning = self._reasoning(record, response)
        if is_chat:
            for text in (prompt, response):
                if isinstance(text, str) and recipe.content_type == "auto" and JSON_MESSAGES.match(text):
                    self.tally.note("json_messages", line)
                    break
            return self._chat_pair(line, record, prompt, response, reasoning)
        self._note_lookalikes(line, prompt, response)
        answer = {"role": "assistant", "content": response} | ({"reasoning_content": reasoning} if reasoning else {})
        if reasoning and recipe.chat.reasoning_content != "strip":
            response = think_block(reasoning) + response
        text = f"{prompt}{recipe.separator}{response}" if prompt else response
        trained = [(len(text) - len(response), len(text))] if recipe.loss_mask else None
        return Draft(line, text, None, trained, Conversation([{"role": "user", "content": prompt}, answer]))

    def _chat_pair(self, line: int, record: dict[str, Any], prompt: Any, response: Any, reasoning: str) -> Draft | str:
        asked, answered = _as_messages(prompt, "user"), _as_messages(response, "assistant")
        if isinstance(prompt, str) and answered[0].get("role", answered[0].get("from")) in ("system", "user", "human"):
            asked = []  # preference data repeats the prompt at the start of each answer
        elif answered[: len(asked)] == asked:
            answered = answered[len(asked) :]
        last = answered[-1] if answered else None
        if reasoning and isinstance(last, dict) and not any(map(last.get, REASONING_KEYS)):
            answered = [*answered[:-1], last | {"reasoning_content": reasoning}]
        if isinstance(prompt, str):
            return self._conversation(line, asked + answered, record)
        return self._conversation(line, answered, record, asked)

    def _reasoning(self, record: dict[str, Any], response: Any) -> str:
        """Give the reasoning that lies beside a pair's response, unless the response has some already."""
        thoughts = [
            thought
            for thought in map(record.get, self.reasoning_keys)
            if isinstance(thought, str) and (len(thought.split()) > 1 or len(thought.strip()) > _MOST_SWITCH_CHARS)
        ]
        said = "\n".join(leaves([response])) if thoughts else ""
        new = (thought for thought in thoughts if thought.strip() not in said and "</think>" not in said)
        return "\n".join(dict.fromkeys(new))

    def _note_unread(self, line: int, record: dict[str, Any], prompt: Any, response: Any, is_chat: bool) -> None:
        fields = self.prompt_parts.intersection(record).difference(self.system_fields if is_chat else ())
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
            kind = f"unread_field:{field}:{shape}" if isinstance(prompt, str) else f"unread_beside_turns:{field}"
            self.tally.note(kind, line, self.recipe.fields[0])

    def _conversation(
        self, line: int, written: list[Any], record: dict[str, Any], context: list[Any] | None = None
    ) -> Draft | str:
        self.tally.has_chat = True
        if self.tally.size_bytes > LIMITS.conversation_chars:
            _check_turns(len(str([written, context])))
        rendering = self.renderer.render(written, record, context)
        findings = rendering.conversation.findings
        if rendering.is_incomplete and self.recipe.chat.unrendered == "drop":
            kind = next(kind for kind in findings if kind.startswith("lost_"))  # so that the counts add up
            self.tally.note(kind, line, findings[kind])
            return "not_rendered"
        for kind, detail in findings.items():
            self.tally.note(f"{kind}:{KEPT}" if kind.startswith("lost_") else kind, line, detail)
        return Draft(line, rendering.text, rendering.messages, rendering.trained, rendering.conversation)


@functools.lru_cache(maxsize=256)
def _close_name(name: str, others: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(name, others, cutoff=0.8)), None)


def _check_turns(chars: int) -> None:
    if chars > LIMITS.conversation_chars:
        raise BadRecordError(
            f"its turns have over {LIMITS.conversation_chars:,} characters; split it into shorter records"
        )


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
