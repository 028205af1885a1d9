"""The form in which one chat template takes messages, learnt by rendering made-up conversations."""

import json
from functools import cached_property
from typing import Any

from tokenblend.documents.chat.messages import Message, parsed_if_json
from tokenblend.documents.chat.template import Template
from tokenblend.documents.records import BadRecordError

QUESTION = {"role": "user", "content": "@question@"}

ANSWER = {"role": "assistant", "content": "@answer@"}

RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "probe", "content": "@result@"}

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}

_FUNCTION = {"name": "probe", "description": "@tool@", "parameters": _PARAMETERS}

TOOLS = [{"type": "function", "function": _FUNCTION}]


def made_up_call(arguments: Any) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n"


def _with_thought(message: Message, reasoning: str) -> Message:
    thought, content = think_block(reasoning), message.get("content", "")
    return message | {"content": _parts(thought) + content if isinstance(content, list) else f"{thought}{content}"}


class Dialect:
    def __init__(self, template: Template, tools: Any = None) -> None:
        """`tools` go with each made-up conversation, for a template that needs some."""
        self.template, self._tools = template, tools
        self._takes_parts: dict[str, bool] = {}

    def attempt(self, messages: list[Message], prompt: bool = False, tools: Any = None) -> str:
        """Render a made-up conversation; a refusal gives no text."""
        try:
            return self.template.render(messages, tools or self._tools, prompt)
        except BadRecordError:
            return ""

    @cached_property
    def needs_parts(self) -> bool:
        """Templates of vision models read only lists of parts."""
        as_parts = [message | {"content": _parts(message["content"])} for message in (QUESTION, ANSWER)]
        return "@answer@" not in self.attempt([QUESTION, ANSWER]) and "@answer@" in self.attempt(as_parts)

    def takes_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            message = {"role": role, "content": _parts("@one@", "@two@")}
            before = {"assistant": [QUESTION], "tool": [QUESTION, self._call]}.get(role, [])
            after = [QUESTION] if role == "system" else []
            text = self.attempt([*self.adapt(before, "native"), RESULT | message, *self.adapt(after, "native")])
            between = text.partition("@one@")[2].partition("@two@")[0]
            self._takes_parts[role] = "@one@" in text and "@two@" in text and "type" not in between
        return self._takes_parts[role]

    @cached_property
    def _native_reasoning(self) -> str:
        return self.attempt(self.adapt([QUESTION, ANSWER | {"reasoning_content": "@thought@"}], "native"))

    @cached_property
    def takes_reasoning(self) -> bool:
        return "@thought@" in self._native_reasoning

    @cached_property
    def misplaces_think_tags(self) -> bool:
        """Whether it has a place for reasoning, and prints <think> text elsewhere: as part of the answer."""
        inline = self.attempt(self.adapt([QUESTION, _with_thought(ANSWER, "@thought@")], "native"))
        differs = "".join(inline.split()) != "".join(self._native_reasoning.split())
        return self.takes_reasoning and "@thought@" in inline and differs

    @cached_property
    def takes_tools(self) -> bool:
        return "probe" in self.attempt(self.adapt([QUESTION, ANSWER], "native"), tools=TOOLS)

    @cached_property
    def needs_wrapped_tools(self) -> bool:
        bare = self.attempt(self.adapt([QUESTION, ANSWER], "native"), tools=[_FUNCTION])
        return self.takes_tools and "probe" not in bare

    @property
    def _call(self) -> Message:
        return made_up_call({"x": "@argument@"})

    @cached_property
    def _call_form(self) -> tuple[bool, bool, dict[str, Any]]:
        """Whether arguments must be text and calls must be bare, and what stands for a call's missing content."""
        empty = _parts("") if self.needs_parts else ""
        question = self.adapt([QUESTION], "native")
        for bare, as_text in ((False, False), (False, True), (True, False), (True, True)):
            message = made_up_call('{"x": "@argument@"}') if as_text else self._call
            if bare:
                message["tool_calls"] = [message["tool_calls"][0]["function"]]
            for no_content in ({}, {"content": empty}, {"content": None}):
                text = self.attempt([*question, message | no_content]).rpartition("@question@")[2]
                if "probe" in text and "None" not in text and "{'x'" not in text:
                    return as_text, bare, no_content
        return False, False, {"content": empty}

    def adapt(self, messages: list[Message], reasoning: str) -> list[Message]:
        """Bring messages to this template's form, with their reasoning where `reasoning_content` says."""
        needs_parts = self.needs_parts
        return [
            message
            if len(message) == 2 and type(message.get("content")) is str and not needs_parts
            else self._adapt(message, reasoning)
            for message in messages
        ]

    def _adapt(self, message: Message, reasoning: str) -> Message:
        if "reasoning_content" in message and reasoning == "auto":
            reasoning = "native" if self.takes_reasoning else "inline"
        message = place_reasoning(message, reasoning)
        if calls := message.get("tool_calls"):
            as_text, bare, no_content = self._call_form
            calls = [with_arguments(call, as_text) for call in calls]
            message["tool_calls"] = [call["function"] for call in calls] if bare else calls
            if "content" not in message:
                return message | no_content
        content = message.setdefault("content", "")
        if is_parts(content) and not self.takes_parts(message["role"]):
            message["content"] = "".join(part["text"] for part in content)
        elif isinstance(content, list | dict) and not is_parts(content) and not self._prints_results_as_json:
            message["content"] = json.dumps(content, ensure_ascii=False)
        if self.needs_parts and isinstance(message["content"], str):
            message["content"] = _parts(message["content"])
        return message

    @cached_property
    def _prints_results_as_json(self) -> bool:
        """Whether it writes out a tool's structured result itself, and not as Python does."""
        asked = self.adapt([QUESTION, self._call], "native")
        results = ({"x": "@result@"}, [{"x": "@result@"}])
        texts = [self.attempt([*asked, RESULT | {"content": result}]) for result in results]
        return all("@result@" in text and "'@result@'" not in text for text in texts)


def is_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.keys() == {"type", "text"} for part in content)
    )


def place_reasoning(message: Message, mode: str) -> Message:
    """Copy a message, with its reasoning left to the template, put inline, or stripped."""
    message = dict(message)
    if mode == "native":  # templates disagree on the field's name, and `transformers` fills in both
        if names := [key for key in ("reasoning_content", "thinking", "reasoning") if key in message]:
            message = {"thinking": message[names[0]]} | message | {"reasoning_content": message[names[0]]}
        return message
    reasoning = message.pop("reasoning_content", None)
    return _with_thought(message, reasoning) if reasoning and mode == "inline" else message


def with_arguments(call: Any, as_text: bool) -> Any:
    """Copy a tool call, with its arguments as JSON text or as an object."""
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": with_arguments(call["function"], as_text)}
    arguments = call.get("arguments")
    if as_text:
        return call if isinstance(arguments, str) else call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    parsed = parsed_if_json(arguments)
    return call | {"arguments": parsed} if isinstance(parsed, dict) else call
