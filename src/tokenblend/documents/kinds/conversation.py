"""A list of messages, which the chat template renders. `documents/chat/` reads them and finds what is trained on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tokenblend.documents.chat.conversations import KWARGS_FIELD, Adapted, ConversationRenderer, Rendering
from tokenblend.documents.chat.dialect import is_parts, think_block
from tokenblend.documents.chat.messages import (
    UNDERSTOOD_KEYS,
    Conversation,
    Message,
    is_content,
    parsed_if_json,
    usual_role,
)
from tokenblend.documents.findings import KEPT
from tokenblend.documents.kinds.kind import (
    DroppedRecordError,
    Parts,
    Record,
    RecordKind,
    RenderedText,
    as_text,
    check_size_of_turns,
)
from tokenblend.documents.records import BadRecordError, leaves
from tokenblend.limits import LIMITS
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

CHOSEN_FIELD = "chosen"
"""Where preference data keeps the answer that ends its conversation."""


@dataclass(slots=True, kw_only=True)
class RenderedConversation(RenderedText):
    is_chat: ClassVar[bool] = True
    has_prompt: ClassVar[bool] = True

    conversation: Conversation
    """As the record holds it, whatever its layout and its template."""

    def content(self) -> str:
        return self._joined(map(_said, self.conversation.messages))

    def identity(self) -> str:
        """Give the content, with who says what, and which turns are flagged."""
        flagged = self.conversation.flagged
        turns: list[Any] = []
        for number, message in enumerate(self.conversation.messages):
            turns += _said(message), usual_role(message), "untrained" if number in flagged else ""
        return self._joined(turns)

    def prompts(self) -> tuple[str, str]:
        asked, questions = [], []
        for message in self.conversation.messages:
            role = usual_role(message)
            text = "\n".join(leaves([_said(message)])).strip() if role in ("system", "user") else ""
            if text:
                asked.append(text)
                if role == "user":
                    questions.append(text)
        whole = "\n".join(asked) or self.identity()
        return questions[0] if questions else whole, whole

    def parts(self) -> Parts:
        said: dict[str, list[Any]] = {"system": [], "user": [], "assistant": []}
        for message in self.conversation.messages:
            said.get(usual_role(message), said["user"]).append(_said(message))
        return Parts(
            self._joined(said["system"]), "\n".join(leaves(said["user"])), "\n".join(leaves(said["assistant"]))
        )

    def _joined(self, turns: Iterable[Any]) -> str:
        tools = [tool.get("function", tool) for tool in self.conversation.tools or ()]
        return "\n".join(leaves([tools, self.conversation.template_variables, *turns]))


class ConversationKind(RecordKind):
    name = "conversation"
    parts = ("content",)
    column_names = ("messages",)
    beside = (CHOSEN_FIELD,)
    has_plain_texts = True  # those that `keep_empty` keeps

    @classmethod
    def is_asked_for(cls, entry: "Entry") -> bool:
        return entry.content_type == "messages"

    @classmethod
    def key(cls, entry: "Entry") -> None:
        """Add nothing: `chat_key` has the options, since the records of any kind may go through the chat template."""

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        super().__init__(recipe, tally)
        self._renderer = ConversationRenderer(recipe)

    def render(self, line: int, record: Record) -> RenderedText:
        [field] = self.recipe.fields
        value = self.value(line, record, field)
        if is_empty(value, self.recipe):
            raise DroppedRecordError("empty")
        if isinstance(value, list):
            return self.render_list(line, record, field, value)
        return RenderedText(line, as_text(field, value))

    def columns(self, line: int, record: Record) -> Record:
        [field] = self.recipe.fields
        value = self.value(line, record, field)
        if not isinstance(value, list):
            return {"text": self.flattened(value)}
        adapted = self.adapt(record, self.as_messages(field, value))
        return self.chat_columns(adapted, messages=slice(None))

    def as_messages(self, field: str, items: list[Any]) -> list[Any]:
        """Read a field that holds a whole conversation: as messages, or as texts that take turns."""
        for item in items:
            if not isinstance(item, str) or item.lstrip().startswith("{"):
                return items
        if self.recipe.content_type != "messages":
            raise BadRecordError(
                f"`{field}` is a list of texts; set `content_type: messages` if user and assistant take turns in "
                f"it, or join them with `content_template: \"{{{{ {field} | join(' ') }}}}\"`"
            )
        return [{"role": "assistant" if turn % 2 else "user", "content": text} for turn, text in enumerate(items)]

    def render_list(self, line: int, record: Record, field: str, items: list[Any]) -> RenderedConversation:
        adapted = self.adapt(record, self.as_messages(field, items))
        rendered = self.render_messages(line, adapted)
        is_unanswered = adapted.messages and adapted.messages[-1]["role"] != "assistant"
        if is_unanswered and field not in (CHOSEN_FIELD, *self.templates) and record.get(CHOSEN_FIELD):
            self.tally.note(f"unread_response:{CHOSEN_FIELD}", line, field)
        return rendered

    def adapt(self, record: Record, written: list[Any], context: list[Any] | None = None) -> Adapted:
        """Read `context` and `written` as one conversation. Nothing in `context` is trained on."""
        self.tally.has_chat = True
        if self.tally.size_bytes > LIMITS.conversation_chars:
            check_size_of_turns(len(str([written, context])))
        return self._renderer.adapt(written, record, context)

    def chat_columns(self, adapted: Adapted, **ranges: slice) -> Record:
        """Give a column for each range of the messages, and those for what else the template gets."""
        conversation = adapted.conversation
        messages = [
            message | {"weight": 0} if number in conversation.flagged else message
            for number, message in enumerate(adapted.messages)
        ]
        columns: Record = {name: messages[numbers] for name, numbers in ranges.items()}
        if conversation.tools:
            columns["tools"] = conversation.tools
        if variables := self.recipe.chat.kwargs | (conversation.template_variables or {}):
            columns[KWARGS_FIELD] = variables
        return columns

    def render_messages(self, line: int, adapted: Adapted) -> RenderedConversation:
        [rendering] = self.render_each(line, [adapted], finds_turns=True)
        return RenderedConversation(line, rendering.text, rendering.trained, conversation=rendering.conversation)

    def render_each(self, line: int, conversations: list[Adapted], finds_turns: bool) -> list[Rendering]:
        """Render the conversations of one record, and count each of their findings once."""
        renderings = []
        findings: dict[str, str] = {}
        for adapted in conversations:
            renderings.append(self._renderer.render(adapted, finds_turns))
            findings |= adapted.conversation.findings
        if findings and self.recipe.chat.unrendered == "drop" and any(each.is_incomplete for each in renderings):
            first_loss = next(name for name in findings if name.startswith("lost_"))  # so that the counts add up
            self.tally.note(first_loss, line, findings[first_loss])
            raise DroppedRecordError("not_rendered")
        for name, detail in findings.items():
            self.tally.note(f"{name}:{KEPT}" if name.startswith("lost_") else name, line, detail)
        return renderings


def is_empty(content: Any, recipe: Recipe) -> bool:
    return content is None or content == [] or (content == "" and not recipe.keep_empty)


def _said(message: Message) -> Any:
    """Give the values of a message, without its role, its metadata and the ids of its calls."""
    content = message.get("content")
    if type(content) is str and len(message) == 2 and message["role"] != "tool":
        return content
    if is_parts(content):
        content = "".join(part["text"] for part in message["content"])
    if message["role"] == "tool" and isinstance(content, str) and content.startswith(("{", "[")):
        content = parsed_if_json(content)
    if reasoning := message.get("reasoning_content"):
        content = think_block(reasoning) + "\n".join(leaves([content]))
    calls = message.get("tool_calls")
    others = [message[key] for key in sorted(message.keys() - UNDERSTOOD_KEYS) if is_content(message, key)]
    return [others, content, list(map(_called, calls)) if isinstance(calls, list) else calls]


def _called(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    return [function.get("name"), parsed_if_json(function.get("arguments"))] if isinstance(function, dict) else call
