"""A preference pair: a prompt, the answer that was chosen, and the one that was rejected."""

import os
import unicodedata
from typing import TYPE_CHECKING, Any

from tokenblend.documents.kinds.exchange import (
    ANSWER_MARK,
    ChatExchange,
    ExchangeKind,
    TextExchange,
    refuse_blank,
    turns_of,
)
from tokenblend.documents.kinds.kind import DroppedRecordError, Record
from tokenblend.documents.records import BadRecordError, leaves

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

_PROMPT_FIELDS = ("prompt", "query", "problem")
"""Besides those of `PROMPT_PARTS`."""


class PreferenceKind(ExchangeKind):
    name = "preference"
    described = "preference pairs"
    parts = ("prompt", "chosen", "rejected")
    column_names = parts
    beside = (*ExchangeKind.beside, *_PROMPT_FIELDS)

    @classmethod
    def parts_of(cls, entry: "Entry") -> tuple[str, ...]:
        """Without a prompt of its own, each answer starts with it."""
        return cls.parts if entry.names_part("prompt") else cls.parts[1:]

    @classmethod
    def titles(cls, has_marked_tokens: bool) -> tuple[str, ...]:
        return cls.column_names

    def _verdicts(self, line: int, record: Record) -> tuple[str, ...]:
        return "chosen", "rejected"

    def _sides(self, line: int, record: Record) -> list[Any]:
        *prompt, chosen, rejected = (self._side(line, record, field) for field in self.recipe.fields)
        refuse_blank(chosen, rejected)
        if chosen == rejected:
            raise DroppedRecordError("same_answers")
        return [prompt[0] if prompt else "", chosen, rejected]

    def _exchange(self, line: int, record: Record, prompt: Any, *answers: Any) -> TextExchange | ChatExchange:
        if len(self.recipe.fields) == len(self.parts) or not all(isinstance(answer, str) for answer in answers):
            return super()._exchange(line, record, prompt, *answers)
        if self.recipe.prompt_format == "chat":
            return super()._exchange(line, record, "", *map(turns_of, answers))
        start = _prompt_length(*answers)
        if not start:
            raise BadRecordError("the two answers do not start with the same prompt; name it with `prompt_field`")
        prompt, rests = answers[0][:start], [answer[start:] for answer in answers]
        refuse_blank(*rests)
        return TextExchange(prompt, rests, question=prompt.strip().partition("\n")[0])

    def _note_doubts(self, line: int, record: Record, prompt: Any, *answers: Any) -> None:
        super()._note_doubts(line, record, prompt, *answers)
        if prompt and all(isinstance(side, str) and side.startswith(str(prompt)) for side in (prompt, *answers)):
            self.tally.note("repeated_prompt", line)

    def _note_unread(self, line: int, record: Record, prompt: object, response: object, is_chat: bool) -> None:
        if len(self.recipe.fields) == len(self.parts):
            super()._note_unread(line, record, prompt, response, is_chat)
            return
        said = "".join(leaves([prompt, response]))
        for field in (*_PROMPT_FIELDS, "question", "instruction", "input"):
            if isinstance(record.get(field), str) and record[field].strip() not in said and field not in self._read:
                self.tally.note(f"unread_prompt:{field}", line)


def _prompt_length(chosen: str, rejected: str) -> int:
    """Find where the start that two texts share ends, short of half a word."""
    shared = os.path.commonprefix([chosen, rejected])
    if ANSWER_MARK in shared:
        return shared.rindex(ANSWER_MARK) + len(ANSWER_MARK)
    end = min(len(shared), len(chosen) - 1, len(rejected) - 1)
    # Wide letters, as in Chinese, have no spaces between their words.
    while end and shared[end - 1].isalnum() and unicodedata.east_asian_width(shared[end - 1]) != "W":
        end -= 1
    return len(shared[:end].rstrip())
