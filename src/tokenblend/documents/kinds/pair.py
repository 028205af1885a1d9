"""A prompt and its response: joined as plain text, or put through the chat template."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from tokenblend.documents.chat.conversations import Adapted
from tokenblend.documents.chat.dialect import think_block
from tokenblend.documents.chat.messages import REASONING_KEYS
from tokenblend.documents.kinds.kind import DroppedRecordError, Parts, Record, RenderedText
from tokenblend.documents.kinds.prompted import PromptedKind, as_messages, opens_conversation
from tokenblend.documents.records import leaves
from tokenblend.store.chunks import Tally
from tokenblend.store.options import TURNS_VERSION, Recipe

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

_MOST_SWITCH_CHARS = 16
"""A single word so short under `reasoning` is a setting, such as "on" or "high"."""


@dataclass(slots=True, kw_only=True)
class RenderedPair(RenderedText):
    """A pair that is joined as plain text."""

    has_prompt: ClassVar[bool] = True

    prompt: str
    answer: str
    """The response with its reasoning, even if `text` leaves that out."""

    def content(self) -> str:
        return f"{self.prompt}\n{self.answer}" if self.prompt else self.answer

    def prompts(self) -> tuple[str, str]:
        question = self.prompt.strip() or self.content()
        return question, question

    def parts(self) -> Parts:
        return Parts(prompt=self.prompt, answer=self.answer)


class PairKind(PromptedKind):
    name = "pair"
    parts = ("prompt", "response")
    column_names = ("prompt", "completion")
    beside = (*PromptedKind.beside, *REASONING_KEYS)
    own_keys = ("prompt_format", "separator")

    @classmethod
    def key(cls, entry: "Entry") -> list[object]:
        strips = entry.reasoning_content == "strip"
        return [TURNS_VERSION, entry.prompt_format, entry.separator, entry.loss_mask, strips, entry.system_field]

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        super().__init__(recipe, tally)
        takes_reasoning = not (recipe.compat or recipe.reads_export or "response_template" in self.templates)
        self._reasoning_keys = [key for key in REASONING_KEYS if key not in self._read] if takes_reasoning else []

    def render(self, line: int, record: Record) -> RenderedText:
        prompt, response = self._sides(line, record)
        self._note_doubts(line, record, prompt, response)
        if self._is_chat(prompt, response):
            return self._conversations.render_messages(line, self._adapted(record, prompt, response))
        return self._as_plain_text(line, record, prompt, response)

    def columns(self, line: int, record: Record) -> Record:
        prompt, response = self._sides(line, record)
        if not self._is_chat(prompt, response):
            text = self.flattened(self._as_plain_text(line, record, prompt, response).text)
            start = len(prompt + self.recipe.separator) if prompt else 0  # TRL puts nothing between the two
            return {"prompt": text[:start], "completion": text[start:]}
        adapted = self._adapted(record, prompt, response)
        start = adapted.first_answer
        return self._conversations.chat_columns(adapted, prompt=slice(start), completion=slice(start, None))

    def _sides(self, line: int, record: Record) -> tuple[Any, Any]:
        prompt, response = (self._side(line, record, field) for field in self.recipe.fields)
        if not response:
            raise DroppedRecordError("empty")
        return prompt, response

    def _as_plain_text(self, line: int, record: Record, prompt: str, response: str) -> RenderedPair:
        recipe, reasoning = self.recipe, self._reasoning(record, response)
        answer = think_block(reasoning) + response if reasoning else response
        shown = response if recipe.chat.reasoning_content == "strip" else answer
        text = f"{prompt}{recipe.separator}{shown}" if prompt else shown
        trained = [(len(text) - len(shown), len(text))] if recipe.loss_mask else None
        return RenderedPair(line, text, trained, prompt=prompt, answer=answer)

    def _adapted(self, record: Record, prompt: Any, response: Any) -> Adapted:
        asked, answered = as_messages(prompt, "user"), as_messages(response, "assistant")
        if isinstance(prompt, str) and opens_conversation(answered):
            asked = []
        elif answered[: len(asked)] == asked:
            answered = answered[len(asked) :]
        last, reasoning = answered[-1] if answered else None, self._reasoning(record, response)
        if reasoning and isinstance(last, dict) and not any(map(last.get, REASONING_KEYS)):
            answered = [*answered[:-1], last | {"reasoning_content": reasoning}]
        if isinstance(prompt, str):
            return self._conversations.adapt(record, asked + answered)
        return self._conversations.adapt(record, answered, context=asked)

    def _reasoning(self, record: Record, response: Any) -> str:
        """Give the reasoning that lies beside the response, unless the response has some already."""
        thoughts = [thought for thought in map(record.get, self._reasoning_keys) if _is_thought(thought)]
        if not thoughts:
            return ""
        said = "\n".join(leaves([response]))
        if "</think>" in said:
            return ""
        return "\n".join(dict.fromkeys(thought for thought in thoughts if thought.strip() not in said))


def _is_thought(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and (len(value.split()) > 1 or len(value.strip()) > _MOST_SWITCH_CHARS)
