"""What a document says, and the hashes of that: its id and its prompt's keys. No layout or tokenizer moves them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.chat.dialect import is_parts, think_block
from tokenblend.documents.chat.messages import Conversation, Message, is_content, parsed_if_json, usual_role
from tokenblend.documents.drafts import Draft, draft_records, only_texts
from tokenblend.documents.records import leaves
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe


def contents_of(data: bytes | TokenRows, recipe: Recipe, tally: Tally) -> dict[int, str]:
    """Give the content of each record of a segment that can be a document, by line."""
    assert isinstance(data, bytes)
    if (texts := only_texts(data, recipe, tally)) is not None:
        return dict(enumerate(texts))
    return {draft.line: content_of(draft) for draft in draft_records(data, recipe, tally)}


def content_of(draft: Draft) -> str:
    """Give a text as it is, and a conversation or a pair as what is said in it, one thing after another."""
    conversation = draft.conversation
    return _joined(conversation, map(_said, conversation.messages)) if conversation else draft.text


def _identity(draft: Draft) -> str:
    """Give the content, with who says what in a conversation, and which of its turns are flagged."""
    if not (draft.conversation and draft.is_chat):
        return content_of(draft)
    turns = (
        [_said(message), usual_role(message), "untrained" * (number in draft.conversation.flagged)]
        for number, message in enumerate(draft.conversation.messages)
    )
    return _joined(draft.conversation, turns)


def _joined(conversation: Conversation, turns: Iterable[Any]) -> str:
    tools = [tool.get("function", tool) for tool in conversation.tools or ()]
    return "\n".join(leaves([tools, conversation.template_variables, *turns]))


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
    others = [message[key] for key in sorted(message) if is_content(message, key)]
    return [others, content, list(map(_called, calls)) if isinstance(calls, list) else calls]


def _called(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    return [function.get("name"), parsed_if_json(function.get("arguments"))] if isinstance(function, dict) else call


def _prompts(draft: Draft) -> tuple[str, str]:
    """Give the first question, and the system prompt with all the questions. A text is its own prompt."""
    if draft.conversation is None:
        return draft.text, draft.text
    asked = [
        (role, "\n".join(leaves([_said(message)])).strip())
        for message in draft.conversation.messages
        if (role := usual_role(message)) in ("system", "user")
    ]
    whole = "\n".join(text for _, text in asked if text) or _identity(draft)
    return next((text for role, text in asked if role == "user" and text), whole), whole


def ids_of(contents: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, contents)), "<u8")


def hashes_of_lines(drafts: list[Draft], lines: list[int]) -> tuple[NDArray[np.uint64], NDArray[np.uint64] | None]:
    """Give each line's id, and the two keys of its prompt if there are pairs or conversations."""
    by_line = {draft.line: draft for draft in drafts}
    kept = [by_line[line] for line in lines]
    has_prompts = any(draft.conversation for draft in kept)
    prompts = ids_of(text for draft in kept for text in _prompts(draft)) if has_prompts else None
    return ids_of(map(_identity, kept)), prompts
