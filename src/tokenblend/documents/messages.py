"""Conversations as people store them, brought to one form: OpenAI's, with `reasoning_content`."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from tokenblend.documents.records import BadRecordError

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_OTHER_SPELLINGS = {
    **_SHAREGPT_ROLES,
    **dict.fromkeys(("ai", "chatbot", "bing", "bard", "tool_call", "function-call"), "assistant"),
    **dict.fromkeys(("function", "tool_response", "tool_result", "function-response"), "tool"),
    "prompter": "user",
}
_UNLESS_KNOWN = {"developer": "system", "ipython": "tool", "environment": "tool"}
"""Roles that some templates have a place of their own for."""
_CALL_ROLES = ("function_call", "function-call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_FLAG_KEYS = ("weight", "loss_weight", "training", "train", "trainable", "loss", "loss_mask", "step_loss_mask")
_TEXT_KEYS = {"content", "value", "tool_calls", "function_call", *_REASONING_KEYS}
_UNDERSTOOD_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "id", "type"}
_THOUGHT_THEN_CALL = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.DOTALL)


@dataclass(slots=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    """`content` is a text, a list of two or more text parts, a tool's structured result, or absent."""
    untrained: set[int] = field(default_factory=set)
    """The positions of assistant messages that are context only."""
    findings: dict[str, str] = field(default_factory=dict)
    """The detail of each kind."""


def read_messages(written: list[Any], known_words: Container[str]) -> Conversation:
    """Read a list of messages. `known_words` are the roles and keys that the template names."""
    conversation = Conversation()
    for number, message in enumerate(written, 1):
        if (
            type(message) is dict
            and len(message) == 2
            and type(message.get("content")) is str
            and message.get("role") in ROLES
        ):
            conversation.messages.append(message)
        else:
            _add(conversation, parsed_if_json(message), number, known_words)
    return conversation


def _add(conversation: Conversation, written: Any, number: int, known_words: Container[str]) -> None:
    message, messages = _with_role_and_content(written, number), conversation.messages
    spelled = message["role"].strip().lower()
    role = _OTHER_SPELLINGS.get(spelled) or (spelled not in known_words and _UNLESS_KNOWN.get(spelled)) or spelled
    if role in ROLES or role in _UNLESS_KNOWN:
        message["role"] = role
    elif message["role"] not in known_words:
        conversation.findings.setdefault("unknown_role", message["role"][:60])
    if thoughts := [message.pop(key) for key in _REASONING_KEYS if key in message]:
        if not all(isinstance(thought, str) or not thought for thought in thoughts):
            raise BadRecordError(f"the reasoning of message {number} is not text")
        message["reasoning_content"] = "\n".join(dict.fromkeys(filter(None, thoughts)))
    is_trained = _is_trained(message, conversation.findings)
    calls = _as_list(message.pop("tool_calls", None)) + _as_list(message.pop("function_call", None))
    if spelled in _CALL_ROLES and not calls:
        calls = _calls_in_content(message, number)
        if messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in message and is_trained:
            before = messages[-1]  # a call that has a message of its own belongs to the turn that it follows
            messages[-1] = before | {"tool_calls": before.get("tool_calls", []) + [_call(one, number) for one in calls]}
            return
    results = _read_content(message, calls, conversation.findings, number)
    if calls:
        message["tool_calls"] = [_call(one, number) for one in calls]
    for key in sorted(message.keys() - _UNDERSTOOD_KEYS):
        if key not in known_words and message[key] and isinstance(message[key], str | list | dict):
            conversation.findings.setdefault("unknown_key", key[:60])
    messages += results
    if not results or message.get("content") or calls:
        conversation.untrained |= set() if is_trained else {len(messages)}
        messages.append(message)


def _with_role_and_content(written: Any, number: int) -> Message:
    if not isinstance(written, dict):
        raise BadRecordError(f"message {number} is {type(written).__name__}; expected an object with role and content")
    message = {key: value for key, value in written.items() if value is not None}  # as `apply_chat_template` does
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())} | message
        message["role"] = speaker.lower() if speaker.lower() in _CALL_ROLES else message["role"]
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if not isinstance(message.get("role"), str):
        raise BadRecordError(f"message {number} has no `role` or `from`")
    if len(message) > 1 and not written.keys() & _TEXT_KEYS:
        # The text is under a name that the template would ignore.
        raise BadRecordError(f"message {number} has no `content`; it has: {', '.join(map(ascii, message))}")
    return message


def _is_trained(message: Message, findings: dict[str, str]) -> bool:
    """Take the training flags out of a message, and say what they mean."""
    is_trained = True
    for key in [key for key in _FLAG_KEYS if key in message]:
        flag = message.pop(key)
        flag = parsed_if_json(flag.lower()) if isinstance(flag, str) else flag
        if flag not in (0, 1):
            findings.setdefault("odd_flag", key)
        is_trained &= flag != 0
    return is_trained or message["role"] != "assistant"


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    value = parsed_if_json(value)
    return list(value) if isinstance(value, list) else [value] if value else []


def _calls_in_content(message: Message, number: int) -> list[Any]:
    content = message.pop("content", None)
    if isinstance(content, str) and (match := _THOUGHT_THEN_CALL.fullmatch(content)):
        content = match[2]
        message |= {"reasoning_content": match[1].strip()} if match[1] else {}
    if not (calls := _as_list(content)):
        raise BadRecordError(f"message {number} is a tool call, and is empty")
    return calls


def _call(written: Any, number: int) -> dict[str, Any]:
    call = parsed_if_json(written)
    function = parsed_if_json(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecordError(f"message {number} has a tool call that is not a JSON object with a `name`")
    key = next((key for key in ("arguments", "args", "parameters", "input") if function.get(key) is not None), "")
    if function is call:
        bare = {"name": function["name"], "arguments": function.get(key, {})}
        return {name: call[name] for name in ("id",) if name in call} | {"type": "function", "function": bare}
    return call | {"function": function if key == "arguments" else function | {"arguments": function.get(key, {})}}


def _read_content(message: Message, calls: list[Any], findings: dict[str, str], number: int) -> list[Message]:
    """Sort content parts into text, reasoning and `calls`. Returns the tool results among them, as messages."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return []
    parts = content if isinstance(content, list) else [content]
    if message["role"] not in ("user", "assistant", "system") and not (parts and all(map(_is_typed_part, parts))):
        message["content"] = content if isinstance(content, list | dict) else json.dumps(content)
        return []
    texts, results = [], []
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind is None:
            texts.append(part if isinstance(part, str) else json.dumps(part))
        elif kind in ("text", "input_text", "output_text") and (text := _part_text(part)) is not None:
            texts.append(text)
        elif kind in ("thinking", "reasoning", "think") and (text := _part_text(part)) is not None:
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif kind in ("tool_use", "tool_call", "function_call"):
            calls.append(part.get("tool_call", part))
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id", ""), "content": part.get("content", "")}
            results += [result, *_read_content(result, calls, findings, number)]
        elif "type" in part:
            findings.setdefault("lost_part", str(kind)[:60])
        else:
            raise BadRecordError(f"the content of message {number} is an object with no `text` or `type`")
    message["content"] = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return results


def _is_typed_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "output_text", "image", "image_url", "tool_result")


def _part_text(part: dict[str, Any]) -> str | None:
    keys = ("text", "value", "content", "thinking", "reasoning", "think")
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def read_as_modelopt(written: list[Any]) -> Conversation:
    """Read messages for `compat`, which must not improve on the other tool: only ShareGPT's names are changed."""
    messages = [_with_role_and_content(message, number) for number, message in enumerate(written, 1)]
    for message in messages:
        message["role"] = "assistant" if message["role"] == "function_call" else message["role"]
        message.setdefault("content", "")
        if isinstance(calls := parsed_if_json(message.get("tool_calls")), list):
            message["tool_calls"] = calls
    return Conversation(messages)


def read_tools(tools: Any) -> list[Any] | None:
    """Read tool definitions. Parquet cannot hold schemas of differing shapes, so datasets keep them as JSON text."""
    tools = [parsed_if_json(tool) for tool in _as_list(tools)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("the tools are not a list of JSON objects")
    return tools or None


def parsed_if_json(value: Any) -> Any:
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
            if "\\ud" in value or "\\uD" in value:
                json.dumps(parsed, ensure_ascii=False).encode()  # a lone surrogate cannot be tokenized
        except (ValueError, RecursionError):
            return value
        return parsed
    return value
