"""A preference pair: a prompt, the answer that was chosen, and the one that was rejected."""

import os
import re
import string
from typing import TYPE_CHECKING

from tokenblend.documents.chat.messages import Message
from tokenblend.documents.kinds.exchange import ChatExchange, ExchangeKind, TextExchange
from tokenblend.documents.kinds.kind import Record
from tokenblend.documents.records import BadRecordError, leaves

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

_PROMPT_FIELDS = ("prompt", "query", "problem")
"""Besides those of `PROMPT_PARTS`."""
_TURN_MARK = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
ANSWER_MARK = "\n\nAssistant:"
"""Anthropic's HH data, and the many sets made from it, write a whole conversation as one text."""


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

    def _exchange(self, line: int, record: Record) -> TextExchange | ChatExchange:
        sides = [self._side(line, record, field) for field in self.recipe.fields]
        if len(sides) == len(self.parts):
            if sides[0] and all(isinstance(side, str) and side.startswith(str(sides[0])) for side in sides):
                self.tally.note("repeated_prompt", line)
            return self._answered(line, record, sides[0], sides[1:])
        are_texts = all(side and isinstance(side, str) for side in sides)
        if not are_texts:
            return self._answered(line, record, "", sides)
        if self.recipe.prompt_format == "chat":
            return self._answered(line, record, "", list(map(_turns_of, sides)))
        start = _prompt_length(*sides)
        prompt, answers = sides[0][:start], [side[start:] for side in sides]
        self._note_doubts(line, record, prompt, *answers)
        if not prompt:
            raise BadRecordError("the two answers do not start with the same prompt; name it with `prompt_field`")
        return TextExchange(prompt, answers, question=prompt.strip().partition("\n")[0])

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
    shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])
    if ANSWER_MARK in shared:
        return shared.rindex(ANSWER_MARK) + len(ANSWER_MARK)
    return len(shared.rstrip(string.ascii_letters + string.digits).rstrip())


def _turns_of(text: str) -> list[Message]:
    """Read a conversation that is written as one text. What stands before its first mark is taken for an answer."""
    before, *marked = _TURN_MARK.split(text)
    turns = [{"role": "assistant", "content": before}] if before.strip() else []
    for speaker, said in zip(marked[::2], marked[1::2], strict=True):
        turns.append({"role": "user" if speaker == "Human" else "assistant", "content": said})
    return turns or [{"role": "assistant", "content": text}]
