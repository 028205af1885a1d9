"""From a record's messages, and the fields beside them, to its rendering and what is trained on in it."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenblend.documents.chat import Span, Template
from tokenblend.documents.dialect import TOOLS, Dialect, place_reasoning, with_arguments
from tokenblend.documents.message_places import CALL, REASONING, TEXT, Gaps, Piece, trace
from tokenblend.documents.messages import (
    Conversation,
    Message,
    parsed_if_json,
    read_as_modelopt,
    read_messages,
    read_tools,
)
from tokenblend.documents.records import BadRecordError, pick
from tokenblend.documents.turns import Turns, leaves_out_words
from tokenblend.errors import DataError
from tokenblend.store.options import ChatRecipe, Recipe

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
KWARGS_FIELD = "chat_template_kwargs"


@dataclass(slots=True)
class Rendering:
    text: str
    messages: list[Message]
    """As the template got them."""
    trained: list[Span] | None
    findings: dict[str, str]

    @property
    def is_incomplete(self) -> bool:
        return any(kind.startswith("lost_") for kind in self.findings)


@functools.lru_cache(maxsize=64)
def _learnt(source: str, variables_json: str, needs_tools: bool) -> tuple[Dialect, Turns, Gaps]:
    dialect = Dialect(Template(source, json.loads(variables_json)), TOOLS if needs_tools else None)
    return dialect, Turns(dialect), {}


class ConversationRenderer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._variables = recipe.chat.variables | recipe.chat.kwargs
        self._variables_json = json.dumps(self._variables)

    def render(self, written: list[Any], record: dict[str, Any], context: list[Any] | None = None) -> Rendering:
        """Render `context` and `written` as one conversation. Nothing in `context` is trained on."""
        recipe, chat = self.recipe, self.recipe.chat
        tools = pick(record, chat.tools_field)
        tools = None if tools is msgspec.UNSET else read_tools(tools)
        dialect, turns, gaps = self._learnt(record, tools is not None)
        if recipe.compat and not context:
            conversation = read_as_modelopt(written)
            messages = [_for_compat(message, chat.reasoning_content) for message in conversation.messages]
        else:
            conversation = self._read(written, record, context or [], dialect.template)
            messages = dialect.adapt(conversation.messages, chat.reasoning_content)
            if tools and any("function" not in tool for tool in tools) and dialect.needs_wrapped_tools:
                tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        text = dialect.template.render(messages, tools)
        traced, findings = trace(dialect.template, messages, tools, text, gaps), conversation.findings
        for piece in traced.lost:
            if kind := _loss_kind(piece, messages):
                findings.setdefault(kind, messages[piece.message]["role"][:60])
        if "lost_call" in findings:
            findings.pop("arguments_ignored", None)
        if tools and not dialect.takes_tools:
            findings["tools_ignored"] = ""
        if "<think>" in text and any(map(_has_think_tags, messages)) and dialect.misplaces_think_tags:
            findings["think_in_answer"] = ""
        rendering = Rendering(text, messages, None, findings)
        if not recipe.loss_mask:
            findings |= {"flags_ignored": ""} if conversation.untrained and not context else {}
        elif chat.unrendered == "keep" or not rendering.is_incomplete:
            rendering.trained = turns.spans(messages, conversation.untrained, text, traced)
            if traced.generated and leaves_out_words(rendering.trained, traced, messages, conversation.untrained):
                findings["outside_generation"] = ""
            if messages[-1]["role"] == "assistant" and not traced.generated and turns.lacks_last_stop():
                findings["no_last_stop"] = ""
        return rendering

    def _learnt(self, record: dict[str, Any], has_tools: bool) -> tuple[Dialect, Turns, Gaps]:
        templates, variables = self.recipe.chat.templates, self._variables_json
        name = "tool_use" if has_tools and templates.get("tool_use") else "default"
        if not (source := templates.get(name)):
            raise DataError("holds conversations, and the tokenizer has no chat template. Add `chat_template`.")
        if not self.recipe.compat and (own := parsed_if_json(record.get(KWARGS_FIELD))):
            if not isinstance(own, dict):
                raise BadRecordError(f"`{KWARGS_FIELD}` is not a JSON object")
            variables = json.dumps(self._variables | {key: value for key, value in own.items() if value is not None})
        return _learnt(source, variables, name == "tool_use")

    def _read(self, written: list[Any], record: dict[str, Any], context: list[Any], template: Template) -> Conversation:
        conversation = read_messages([*context, *written], template.words)
        messages = conversation.messages
        if context:
            conversation.untrained |= set(range(len(read_messages(context, template.words).messages)))
        for field in system_fields(self.recipe.chat):
            system = pick(record, field)
            if not system or field in self.recipe.read_fields:
                continue
            if not isinstance(system, str):
                raise BadRecordError(f"`{field}` holds {type(system).__name__}, not a system prompt")
            if messages[0]["role"] not in ("system", "developer"):
                messages.insert(0, {"role": "system", "content": system})
                conversation.untrained = {number + 1 for number in conversation.untrained}
            elif system.strip() not in str(messages[0].get("content")):
                conversation.findings["second_system"] = field
        return conversation


def system_fields(chat: ChatRecipe) -> tuple[str, ...]:
    return SYSTEM_FIELDS if chat.system_fields is None else chat.system_fields


def _for_compat(message: Message, reasoning: str) -> Message:
    message = place_reasoning(message, "inline" if reasoning == "auto" else reasoning)
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [with_arguments(call, as_text=False) for call in calls]
    return message


def _has_think_tags(message: Message) -> bool:
    return message["role"] == "assistant" and "</think>" in str(message.get("content"))


def _loss_kind(piece: Piece, messages: list[Message]) -> str | None:
    if piece.kind == TEXT or (piece.kind == REASONING and messages[piece.message]["role"] != "assistant"):
        return "lost_text"
    if piece.kind != REASONING:
        # A template that prints only a call's name has a place for calls, so that is told apart.
        return "lost_call" if piece.kind == CALL else "arguments_ignored"
    later = (messages[number]["role"] for number in range(piece.message + 1, len(messages)))
    return None if any(role in ("user", "assistant") for role in later) else "lost_reasoning"
