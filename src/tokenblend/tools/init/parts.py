"""Works out the kind of a file's records, and which field holds each of their parts."""

import re
from typing import Any, NamedTuple

from tokenblend.documents.chat.messages import parsed_if_json
from tokenblend.documents.kinds.exchange import ANSWER_MARK
from tokenblend.documents.kinds.labelled import LABEL_FIELDS, holds_labels
from tokenblend.documents.records import CONVERSATION_FIELDS, is_message
from tokenblend.tools.init import answers
from tokenblend.tools.init.columns import (
    Columns,
    awaits_answer,
    is_answer,
    is_chat,
    is_text,
    is_unanswered,
    longest_text,
    mostly,
    named_like,
    starts_with_question,
)
from tokenblend.tools.init.found import Kind, Layout

# Each in the order of preference.
TEXT_NAMES = ("text", "content", "raw_content", "document", "body", "article", "code", "story")
PROMPT_NAMES = ("instruction", "prompt", "question", "problem", "query", "input", "inputs")
_RESPONSE_NAMES = ("output", "response", "completion", "chosen", "solution", "answer", "answerkey", "target", "targets")
_REFERENCE = re.compile(
    r"(.*\.)?((reference|gold|expected|final)_)?(answers?|solution|ground_truth|reference|gold|label|tests|test_cases)",
    re.IGNORECASE,
)
_CHOSEN, _REJECTED = (
    re.compile("chosen|(?<!dis)preferred", re.IGNORECASE),
    re.compile("rejected|dispreferred", re.IGNORECASE),
)
_WORDS = re.compile(r"(?<![\\\w])[^\W\d]{2,}\s+[^\W\d]{2}")
_MOST_RESULT_CHARS = 60


class Parts(NamedTuple):
    kind: Kind
    named: dict[str, str]
    """The field of each part, such as the prompt."""
    notes: list[str]
    references: list[str]
    """The fields by which the answers to a prompt can be checked."""


def find_parts(records: list[dict[str, Any]], columns: Columns) -> Parts:
    pair = _preference_pair(columns)
    others = {name: values for name, values in columns.items() if not _REJECTED.search(name)}
    prompt = named_like(others, PROMPT_NAMES, lambda values: is_text(values) or is_chat(values))
    content = named_like(others, CONVERSATION_FIELDS, is_chat)
    response = named_like(others, _RESPONSE_NAMES, is_answer)
    references = [name for name in others if _REFERENCE.fullmatch(name)]
    # One that has answers of its own and merely ends in a question is still a conversation.
    if content and mostly(others[content], awaits_answer if pair or response or references else is_unanswered):
        content, prompt = None, content
    if pair:
        return _preference(columns, prompt, *pair)
    if not content and response and mostly(others[response], starts_with_question):
        content = response  # it holds the prompt too
    if content:
        return _with_label(records, Parts("chat", {"content": content}, [], []))
    if prompt and response and not _is_reference(records, others, prompt, response):
        kind: Kind = "alpaca" if prompt.lower() == "instruction" else "pairs"
        kind = "chat" if is_chat(others[prompt]) or is_chat(others[response]) else kind
        return _with_label(records, Parts(kind, {"prompt": prompt, "response": response}, [], []))
    text = named_like(others, TEXT_NAMES, is_text)
    chat = next((name for name, values in others.items() if name != prompt and is_chat(values)), None)
    is_alone = (
        not text and not chat and prompt and (references or is_chat(others[prompt]) or prompt == longest_text(others))
    )
    if prompt and (response or is_alone):
        notes = [f"`{response}` was taken for a reference answer. To train on it, name it as `response_field`."]
        return Parts("prompts", {"prompt": prompt}, notes if response else [], references)
    if text:
        return Parts("text", {"content": text}, [], [])
    if chat:
        return _with_label(records, Parts("chat", {"content": chat}, [], []))
    text = longest_text(others)
    return Parts(
        "text",
        {"content": text},
        [f"No field has a usual name, so `{text}` was taken: it holds the longest texts."],
        [],
    )


def _preference_pair(columns: Columns) -> tuple[str, str] | None:
    """Find the two answers. Scores, flags and the names of models may be called alike, and are shorter."""
    answered = {
        name: values for name, values in columns.items() if is_answer(values) and not mostly(values, _is_number)
    }
    rejected = {_REJECTED.sub("", name).lower(): name for name in answered if _REJECTED.search(name)}
    rests = {name: _CHOSEN.sub("", name).lower() for name in answered if _CHOSEN.search(name)}
    pairs = [(name, rejected[rest]) for name, rest in rests.items() if rest in rejected]
    return max(pairs, key=lambda pair: (pair[0].lower() == "chosen", len(str(columns[pair[0]]))), default=None)


def _is_number(value: Any) -> bool:
    return isinstance(parsed_if_json(str(value).lower()), int | float)


def _preference(columns: Columns, prompt: str | None, chosen: str, rejected: str) -> Parts:
    named = {"chosen": chosen, "rejected": rejected}
    if prompt and is_text(columns[prompt]) and is_text(columns[chosen]):
        starts = zip(columns[prompt], columns[chosen], columns[rejected], strict=False)
        repeats_prompt = all(
            str(first).startswith(str(asked)) and str(second).startswith(str(asked)) for asked, first, second in starts
        )
    else:
        repeats_prompt = mostly(columns[chosen], starts_with_question)
    return Parts("preference", {"prompt": prompt, **named} if prompt and not repeats_prompt else named, [], [])


def _is_reference(records: list[dict[str, Any]], columns: Columns, prompt: str, response: str) -> bool:
    """Tell an answer that is there to check a model's own from one to train on, which has words or options."""
    if (
        not _REFERENCE.fullmatch(response)
        or answers.reasoning_field(records)
        or answers.has_options(records, prompt, response)
    ):
        return False
    return mostly(columns[response], _is_result) or (is_chat(columns[prompt]) and is_text(columns[response]))


def _is_result(value: Any) -> bool:
    """Tell whether a value is a bare number or formula."""
    text = str(value)
    return len(text) <= _MOST_RESULT_CHARS and bool(re.search(r"[\d\\]", text)) and not _WORDS.search(text)


def _with_label(records: list[dict[str, Any]], parts: Parts) -> Parts:
    label = next((field for field in LABEL_FIELDS if holds_labels(field, records)), None)
    if label is None:
        return parts
    note = f"`{label}` is kept, for KTO. To fine-tune on the good answers, write `where: {label} == true` in its place."
    return Parts("kto", parts.named | {"label": label}, [note], [])


def layout_of(named: dict[str, str], columns: Columns) -> Layout:
    sides = [columns[name] for part, name in named.items() if part != "label"]
    if any(is_chat(values) or mostly(values, lambda value: is_message(parsed_if_json(value))) for values in sides):
        return "messages"
    if "prompt" not in named:
        return "texts" if mostly(sides[0], lambda value: ANSWER_MARK in str(value)) else "running text"
    return "running text" if len(sides) > 1 and mostly(sides[1], lambda value: str(value).startswith(" ")) else "texts"
