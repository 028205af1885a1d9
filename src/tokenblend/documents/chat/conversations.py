"""From a record's messages, and the fields beside them, to its rendering and what is trained on in it."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenblend.documents.chat.dialect import TOOLS, Dialect, place_reasoning, with_arguments
from tokenblend.documents.chat.messages import (
    Conversation,
    Message,
    parsed_if_json,
    read_as_modelopt,
    read_messages,
    read_tools,
    with_thought_apart,
    wrapped_tools,
)
from tokenblend.documents.chat.template import Span, Template
from tokenblend.documents.chat.tracing import CALL, REASONING, TEXT, Fragment, Gaps, trace
from tokenblend.documents.chat.turns import Turns, leaves_out_words
from tokenblend.documents.findings import UNTRAINED_TURN
from tokenblend.documents.prompt_parts import SYSTEM_FIELDS
from tokenblend.documents.records import BadRecordError, leaves, value_at
from tokenblend.errors import DataError
from tokenblend.store.options import ChatRecipe, Recipe

FUNCTIONS_FIELD = "functions"
"""OpenAI's older name for `tools`."""

KWARGS_FIELD = "chat_template_kwargs"


@dataclass(slots=True)
class Adapted:
    """A conversation in the form that its template takes."""

    conversation: Conversation
    """As the record holds it. It has the tools and the findings."""
    messages: list[Message]
    """As the template gets them."""
    dialect: Dialect
    turns: Turns
    gaps: Gaps

    @property
    def first_answer(self) -> int:
        """The number of the first message that is trained on. If none is, it is how many there are."""
        answers = (number for number, message in enumerate(self.messages) if message["role"] == "assistant")
        return next((number for number in answers if number not in self.conversation.untrained), len(self.messages))

    def as_prompt(self, messages: int) -> str:
        """Render the first so many messages, and what opens the answer to them."""
        return self.dialect.template.render(self.messages[:messages], self.conversation.tools, prompt=True)


@dataclass(slots=True)
class Rendering:
    text: str
    trained: list[Span] | None
    conversation: Conversation

    @property
    def is_incomplete(self) -> bool:
        findings = self.conversation.findings
        return bool(findings) and any(kind.startswith("lost_") for kind in findings)


@functools.lru_cache(maxsize=64)
def _learnt(source: str, variables_json: str, needs_tools: bool) -> tuple[Dialect, Turns, Gaps]:
    dialect = Dialect(Template(source, json.loads(variables_json)), TOOLS if needs_tools else None)
    return dialect, Turns(dialect), {}


class ConversationRenderer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._variables = recipe.chat.variables | recipe.chat.kwargs
        self._variables_json = json.dumps(self._variables)

    def adapt(self, written: list[Any], record: dict[str, Any], context: list[Any] | None = None) -> Adapted:
        """Read `context` and `written` as one conversation. Nothing in `context` is trained on."""
        recipe, chat = self.recipe, self.recipe.chat
        tools, variables = self._tools(record), self._own_variables(record)
        dialect, turns, gaps = self._learnt(variables, tools is not None)
        if recipe.compat and not context:
            conversation = read_as_modelopt(written)
            messages = [_for_compat(message, chat.reasoning_content) for message in conversation.messages]
        else:
            conversation = self._read(written, record, context or [], dialect.template)
            if conversation.tools and not tools:
                tools = conversation.tools
                dialect, turns, gaps = self._learnt(variables, True)
            messages = dialect.adapt(self._with_thoughts_placed(conversation.messages, dialect), chat.reasoning_content)
            if tools and any("function" not in tool for tool in tools) and dialect.needs_wrapped_tools:
                tools = wrapped_tools(tools)
        conversation.tools, conversation.template_variables = tools, variables
        return Adapted(conversation, messages, dialect, turns, gaps)

    def render(self, adapted: Adapted, finds_turns: bool) -> Rendering:
        """Render a conversation, and note what the template leaves out of it."""
        recipe, chat, conversation = self.recipe, self.recipe.chat, adapted.conversation
        dialect, turns, messages, tools = adapted.dialect, adapted.turns, adapted.messages, conversation.tools
        text = dialect.template.render(messages, tools)
        traced, findings = trace(dialect.template, messages, tools, text, adapted.gaps), conversation.findings
        for fragment in traced.lost:
            if kind := _loss_kind(fragment, messages):
                findings.setdefault(kind, messages[fragment.message]["role"][:60])
        if "lost_call" in findings:
            findings.pop("lost_arguments", None)
        if tools and not _shows_tools(text, messages, tools, dialect):
            findings["lost_tools"] = ""
        if "<think>" in text and any(map(_has_think_tags, messages)) and dialect.misplaces_think_tags:
            findings["think_in_answer"] = ""
        rendering = Rendering(text, None, conversation)
        if not finds_turns:
            return rendering
        if conversation.flagged:
            findings[UNTRAINED_TURN if recipe.loss_mask else "flags_ignored"] = ""
        if recipe.loss_mask and (chat.unrendered == "keep" or not rendering.is_incomplete):
            rendering.trained = turns.spans(messages, conversation.untrained, text, traced)
            if traced.generated and leaves_out_words(rendering.trained, traced, messages, conversation.untrained):
                findings["outside_generation"] = ""
            if messages[-1]["role"] == "assistant" and not traced.generated and turns.missing_last_stop:
                findings["no_last_stop" if len(rendering.trained) > 1 else "never_stops"] = turns.missing_last_stop
        return rendering

    def _tools(self, record: dict[str, Any]) -> list[Any] | None:
        field = self.recipe.chat.tools_field
        written = value_at(record, field)
        tools = None if written is msgspec.UNSET else read_tools(written)
        if tools is None and field == "tools" and not self.recipe.compat:
            return read_tools(record.get(FUNCTIONS_FIELD), wrapped=True)
        return tools

    def _own_variables(self, record: dict[str, Any]) -> dict[str, Any] | None:
        own = None if self.recipe.compat else parsed_if_json(record.get(KWARGS_FIELD))
        if own and not isinstance(own, dict):
            raise BadRecordError(f"`{KWARGS_FIELD}` is not a JSON object")
        return {key: value for key, value in own.items() if value is not None} if own else None

    def _with_thoughts_placed(self, messages: list[Message], dialect: Dialect) -> list[Message]:
        """Treat a <think> block that starts an answer as reasoning, where leaving it there would be wrong."""
        mode = self.recipe.chat.reasoning_content
        if mode == "strip" or (mode != "inline" and dialect.misplaces_think_tags):
            return list(map(with_thought_apart, messages))
        return messages

    def _learnt(self, own_variables: dict[str, Any] | None, has_tools: bool) -> tuple[Dialect, Turns, Gaps]:
        templates = self.recipe.chat.templates
        name = "tool_use" if has_tools and templates.get("tool_use") else "default"
        source = templates.get(name)
        if not source:
            raise DataError(
                "holds conversations, and the tokenizer has no chat template, or renders them with its own "
                "`apply_chat_template` code, which tokenblend does not run. Add `chat_template`."
            )
        variables = json.dumps(self._variables | own_variables) if own_variables else self._variables_json
        return _learnt(source, variables, name == "tool_use")

    def _read(self, written: list[Any], record: dict[str, Any], context: list[Any], template: Template) -> Conversation:
        conversation = read_messages([*context, *written], template.words)
        messages = conversation.messages
        if context:
            conversation.untrained |= set(range(len(read_messages(context, template.words).messages)))
        for field in system_fields(self.recipe.chat):
            system = value_at(record, field)
            if not system or field in self.recipe.read_fields:
                continue
            if not isinstance(system, str):
                raise BadRecordError(f"`{field}` holds {type(system).__name__}, not a system prompt")
            if messages[0]["role"] not in ("system", "developer"):
                messages.insert(0, {"role": "system", "content": system})
                conversation.untrained = {number + 1 for number in conversation.untrained}
                conversation.flagged = {number + 1 for number in conversation.flagged}
            elif not any(system.strip() in text for text in leaves([messages[0].get("content")])):
                conversation.findings["lost_system"] = field
        return conversation


def system_fields(chat: ChatRecipe) -> tuple[str, ...]:
    return SYSTEM_FIELDS if chat.system_fields is None else chat.system_fields


def _for_compat(message: Message, reasoning: str) -> Message:
    message = place_reasoning(message, "inline" if reasoning == "auto" else reasoning)
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        message["tool_calls"] = [with_arguments(call, as_text=False) for call in calls]
    return message


def _shows_tools(text: str, messages: list[Message], tools: list[Any], dialect: Dialect) -> bool:
    """Tell whether the tools are declared: by the template, or by a prompt that spells them out itself."""
    names = leaves(tool["function"].get("name") for tool in wrapped_tools(tools) if isinstance(tool["function"], dict))
    if dialect.takes_tools:
        return all(name in text or json.dumps(name) in text for name in names)
    prompt = "\n".join(leaves([messages[0].get("content")]))
    is_declaration = messages[0]["role"] != "user" or "{" in prompt  # a question may name a tool by chance
    return bool(names) and is_declaration and all(name in prompt for name in names)


def _has_think_tags(message: Message) -> bool:
    return message["role"] == "assistant" and "</think>" in str(message.get("content"))


def _loss_kind(fragment: Fragment, messages: list[Message]) -> str | None:
    if fragment.kind == TEXT or (fragment.kind == REASONING and messages[fragment.message]["role"] != "assistant"):
        return "lost_text"
    if fragment.kind != REASONING:
        # A template that prints only a call's name has a place for calls, so that is told apart.
        return "lost_call" if fragment.kind == CALL else "lost_arguments"
    later = (messages[number]["role"] for number in range(fragment.message + 1, len(messages)))
    return None if any(role in ("user", "assistant") for role in later) else "lost_reasoning"
