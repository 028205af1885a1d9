"""Conversations as people store them, brought to the form that chat templates take."""

import json
from typing import Any

from tokenblend.documents.records import BadRecordError

Message = dict[str, Any]
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def tidy_messages(messages: list[Any], reasoning_content: str) -> list[Message]:
    return [_tidy(message, number, reasoning_content) for number, message in enumerate(messages, 1)]


def tidy_tools(tools: Any) -> list[Any] | None:
    """Parquet cannot hold schemas of differing shapes, so datasets keep them as JSON text."""
    tools = parsed_if_json(tools) or None
    if tools is None:
        return None
    tools = [parsed_if_json(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("the tools are not a list of JSON objects")
    return tools


def parsed_if_json(value: Any) -> Any:
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
            json.dumps(parsed, ensure_ascii=False).encode()  # a lone surrogate cannot be tokenized
        except (ValueError, RecursionError):
            return value
        return parsed
    return value


def _tidy(message: Any, number: int, reasoning_content: str) -> Message:
    if not isinstance(message, dict):
        raise BadRecordError(f"message {number} is {type(message).__name__}; expected an object with role and content")
    tidy = {key: value for key, value in message.items() if value is not None}  # as `apply_chat_template` does
    if "role" not in tidy and isinstance(speaker := tidy.pop("from", None), str):
        tidy = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())} | tidy
    if "content" not in tidy and "value" in tidy:
        tidy["content"] = tidy.pop("value")
    if not isinstance(tidy.get("role"), str):
        raise BadRecordError(f"message {number} has no `role` or `from`")
    if len(tidy) > 1 and not message.keys() & {"content", "value", "tool_calls", "function_call", "reasoning_content"}:
        # The text is under a name that the template would ignore.
        raise BadRecordError(f"message {number} has no `content`; it has: {', '.join(map(ascii, tidy))}")
    tidy.setdefault("content", "")
    if reasoning_content == "native":
        _alias_reasoning(tidy)
    elif (reasoning := tidy.pop("reasoning_content", None)) and reasoning_content == "inline":
        thought, content = f"<think>\n{reasoning}\n</think>\n", tidy["content"]
        tidy["content"] = (
            [{"type": "text", "text": thought}, *content] if isinstance(content, list) else f"{thought}{content}"
        )
    if calls := parsed_if_json(tidy.get("tool_calls")):
        tidy["tool_calls"] = [_with_parsed_arguments(call) for call in calls] if isinstance(calls, list) else calls
    return tidy


def _alias_reasoning(message: Message) -> None:
    """Templates disagree on the field's name, and `transformers` fills in both."""
    reasoning = next((message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message), None)
    if reasoning is not None:
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning


def _with_parsed_arguments(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    call = dict(call)
    if "function" in call:
        call["function"] = _with_parsed_arguments(call["function"])
    if isinstance(arguments := parsed_if_json(call.get("arguments")), dict):
        call["arguments"] = arguments
    return call
