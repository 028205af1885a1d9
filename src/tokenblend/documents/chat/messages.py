"""Conversations as people store them, brought to one form: OpenAI's, with `reasoning_content`."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from tokenblend.documents.records import BadRecordError, leaves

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

_RESULT_PARTS = ("tool_result", "tool_response", "function_response")

_CALL_ROLES = ("function_call", "function-call", "tool_call")

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")

_FLAG_KEYS = (
    *("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "calculate_loss"),
    *("has_loss", "compute_loss", "learn"),
    *("training", "train", "trainable", "do_train"),
)

_INVERSE_FLAG_KEYS = ("masked", "is_masked", "no_loss", "skip_loss", "ignore_loss")

_AMBIGUOUS_FLAG_KEY = "mask"
"""A 1 means "train" in some datasets, and "skip" in others."""

_ALL_FLAG_KEYS = frozenset((*_FLAG_KEYS, *_INVERSE_FLAG_KEYS, _AMBIGUOUS_FLAG_KEY))

_VERDICT_KEY = "label"
"""A flag only if it is true or false: it may also name a class."""

_ABOUT_TRAINING = re.compile(r"(?<![a-z])(?:train(?:ed|ing|able)?|loss|learn(?:able)?|mask(?:ed)?)(?![a-z])")

_TEXT_KEYS = {"content", "value", "tool_calls", "function_call", *REASONING_KEYS}

UNDERSTOOD_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "id", "type"}

_CONTENT_KEYS = {
    *("context", "contexts", "document", "documents", "passage", "passages", "input", "instruction", "text", "value"),
    *("refusal", "function_calls", "tool_results", "tool_responses", "attachments", "image", "images", "audio"),
}

_LEAST_PROSE_WORDS = 8

_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

_THOUGHT_THEN_CALL = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.DOTALL)


@dataclass(slots=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    """`content` is a text, a list of two or more text parts, a tool's structured result, or absent."""
    untrained: set[int] = field(default_factory=set)
    """The positions of assistant messages that are context only."""
    flagged: set[int] = field(default_factory=set)
    """Those of them that a flag marks so."""
    tools: list[Any] | None = None
    template_variables: dict[str, Any] | None = None
    """The record's own."""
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
    role = _OTHER_SPELLINGS.get(spelled, spelled)
    if spelled in _UNLESS_KNOWN and spelled not in known_words:
        role = _UNLESS_KNOWN[spelled]
    if role in ROLES or role in _UNLESS_KNOWN:
        message["role"] = role
    elif message["role"] not in known_words:
        conversation.findings.setdefault("lost_role", message["role"][:60])
    if not message.keys().isdisjoint(REASONING_KEYS):
        thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
        if not all(isinstance(thought, str) or not thought for thought in thoughts):
            raise BadRecordError(f"the reasoning of message {number} is not text")
        message["reasoning_content"] = "\n".join(dict.fromkeys(filter(None, thoughts)))
    is_trained = UNDERSTOOD_KEYS.issuperset(message) or _is_trained(message, conversation.findings)
    for key in ("tools", "functions"):
        if key in message and key not in known_words:
            conversation.tools = conversation.tools or read_tools(message.pop(key), wrapped=key == "functions")
    calls = _as_list(message.pop("tool_calls", None)) + _as_list(message.pop("function_call", None))
    if spelled in _CALL_ROLES and not calls:
        calls = _calls_in_content(message, number)
        follows_turn = messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in message
        if follows_turn and is_trained and len(messages) - 1 not in conversation.flagged:
            before = messages[-1]  # a call that has a message of its own belongs to the turn that it follows
            calls = [_call(call, number) for call in calls]
            messages[-1] = before | {"tool_calls": before.get("tool_calls", []) + calls}
            return
    results = _read_content(message, calls, conversation.findings, number)
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    for key in sorted(message.keys() - UNDERSTOOD_KEYS):
        if key in known_words:
            continue
        if message[key] and isinstance(message[key], str | list | dict):
            conversation.findings.setdefault("lost_key" if is_content(message, key) else "unknown_key", key[:60])
        elif role == "assistant" and message[key] in (0, 1):
            kind = "lost_flag" if _ABOUT_TRAINING.search(key.lower()) else "unknown_flag"
            conversation.findings.setdefault(kind, key[:60])
    messages += results
    if not results or message.get("content") or calls:
        if not is_trained:
            conversation.untrained.add(len(messages))
            conversation.flagged.add(len(messages))
        messages.append(message)


def is_content(message: Message, key: str) -> bool:
    """Tell whether another key of a message holds something that is said, and not metadata such as a language."""
    if key in UNDERSTOOD_KEYS or not isinstance(message[key], str | list | dict):
        return False
    texts, content = leaves([message[key]]), message.get("content")
    repeats_content = isinstance(content, str) and all(text.strip() in content for text in texts)
    if not texts or repeats_content:
        return False
    is_prose = isinstance(message[key], str) and len(message[key].split()) >= _LEAST_PROSE_WORDS
    return key in _CONTENT_KEYS or is_prose


def with_thought_apart(message: Message) -> Message:
    """Move the <think> block that starts an answer to `reasoning_content`."""
    content = message.get("content")
    match = _LEADING_THOUGHT.match(content) if type(content) is str and message["role"] == "assistant" else None
    if not match or message.get("reasoning_content"):
        return message
    return message | {"content": match.string[match.end() :], "reasoning_content": match[1].strip()}


def _with_role_and_content(written: Any, number: int) -> Message:
    if not isinstance(written, dict):
        raise BadRecordError(f"message {number} is {type(written).__name__}; expected an object with role and content")
    message = {key: value for key, value in written.items() if value is not None}  # as `apply_chat_template` does
    speaker = None if "role" in message else message.pop("from", None)
    if isinstance(speaker, str):
        speaker = speaker.lower()
        message = {"role": speaker if speaker in _CALL_ROLES else _SHAREGPT_ROLES.get(speaker, speaker)} | message
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if not isinstance(message.get("role"), str):
        raise BadRecordError(f"message {number} has no `role` or `from`")
    if len(message) > 1 and _TEXT_KEYS.isdisjoint(written):
        # The text is under a name that the template would ignore.
        raise BadRecordError(f"message {number} has no `content`; it has: {', '.join(map(ascii, message))}")
    return message


def _is_trained(message: Message, findings: dict[str, str]) -> bool:
    """Take the training flags out of a message, and say what they mean."""
    flags = {key: message.pop(key) for key in sorted(_ALL_FLAG_KEYS.intersection(message))}
    if message["role"] != "assistant":
        return True
    if isinstance(message.get(_VERDICT_KEY), bool):
        flags[_VERDICT_KEY] = message.pop(_VERDICT_KEY)
    is_trained = True
    for key, written in flags.items():
        flag = parsed_if_json(written.lower()) if isinstance(written, str) else written
        if flag == "":
            continue
        if key == _AMBIGUOUS_FLAG_KEY or not isinstance(flag, int | float):
            findings.setdefault("lost_flag", key)
        elif key in _INVERSE_FLAG_KEYS:
            is_trained &= not flag
        elif flag <= 0:
            is_trained = False
        elif flag != 1:
            findings.setdefault("weighted_turn", key)
    return is_trained


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    value = parsed_if_json(value)
    if isinstance(value, list):
        return list(value)
    return [value] if value else []


def _calls_in_content(message: Message, number: int) -> list[Any]:
    content = message.pop("content", None)
    match = _THOUGHT_THEN_CALL.fullmatch(content) if isinstance(content, str) else None
    if match:
        thought, content = match[1], match[2]
        if thought:
            message["reasoning_content"] = thought.strip()
    calls = _as_list(content)
    if not calls:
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
            is_call = part.get("name") or part.get("function")
            calls += (
                [part] if is_call else _as_list(_first(part, kind, "tool_call", "value", "content", "text") or part)
            )
        elif kind in _RESULT_PARTS:
            said = _first(part, "content", "value", "text", "output", "result", kind)
            call_id = _first(part, "tool_use_id", "tool_call_id")
            result = {"role": "tool", "tool_call_id": call_id, "content": said}
            results += [result, *_read_content(result, calls, findings, number)]
        elif "type" in part:
            findings.setdefault("lost_part", str(kind)[:60])
        else:
            raise BadRecordError(f"the content of message {number} is an object with no `text` or `type`")
    message["content"] = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return results


def _first(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), "")


def _is_typed_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "output_text", "image", "image_url", *_RESULT_PARTS)


def _part_text(part: dict[str, Any]) -> str | None:
    keys = ("text", "value", "content", "thinking", "reasoning", "think")
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def usual_role(message: Message) -> str:
    """Name a message's role as it is under a template that has no roles of its own."""
    return str(_UNLESS_KNOWN.get(message["role"], message["role"]))


def read_as_modelopt(written: list[Any]) -> Conversation:
    """Read messages for `compat`, which must not improve on the other tool: only ShareGPT's names are changed."""
    messages = [_with_role_and_content(message, number) for number, message in enumerate(written, 1)]
    for message in messages:
        if message["role"] == "function_call":
            message["role"] = "assistant"
        message.setdefault("content", "")
        calls = parsed_if_json(message.get("tool_calls"))
        if isinstance(calls, list):
            message["tool_calls"] = calls
    return Conversation(messages)


def read_tools(tools: Any, wrapped: bool = False) -> list[Any] | None:
    """Read tool definitions. Parquet cannot hold schemas of differing shapes, so datasets keep them as JSON text."""
    tools = [parsed_if_json(tool) for tool in _as_list(tools)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("the tools are not a list of JSON objects")
    return (wrapped_tools(tools) if wrapped else tools) or None


def wrapped_tools(tools: list[Any]) -> list[Any]:
    """Bring bare definitions, as in OpenAI's older `functions`, to the form of its `tools`."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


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
