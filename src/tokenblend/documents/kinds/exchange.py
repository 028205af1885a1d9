"""A prompt and the answers that are judged, if any. Only the `records` output can hold these.

Their tokens serve budgets and length bounds: the prompt once, and then each answer. The loss mask marks the answer that
is preferred, so that the tokens say all that the record does.
"""

import functools
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tokenblend.documents.chat.conversations import Adapted
from tokenblend.documents.chat.messages import Conversation, Message, parsed_if_json
from tokenblend.documents.chat.template import Span
from tokenblend.documents.chat.turns import shared_start
from tokenblend.documents.kinds.conversation import RenderedConversation
from tokenblend.documents.kinds.kind import DroppedRecordError, Parts, Record, RenderedText
from tokenblend.documents.kinds.prompted import PromptedKind, as_messages, opens_conversation
from tokenblend.documents.records import BadRecordError, is_message
from tokenblend.store.options import TURNS_VERSION

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

ANSWER_MARK = "\n\nAssistant:"
"""Anthropic's HH data, and the many sets made from it, write a conversation as one text."""
_TURN_MARK = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_VERSION = 2
"""Raise it when the same record would give another document."""


class TextExchange(NamedTuple):
    """TRL puts nothing between the prompt and an answer."""

    prompt: str
    answers: list[str]
    question: str = ""
    """What ties it to other records with the same prompt, if that is not the whole of `prompt`."""


class ChatExchange(NamedTuple):
    conversations: list[Adapted]
    """One for each answer, or the prompt alone."""
    prompt_messages: int


@dataclass(slots=True, kw_only=True)
class RenderedExchange(RenderedText):
    has_prompt: ClassVar[bool] = True

    sides: list[RenderedText]
    """The prompt, then each answer."""
    verdicts: tuple[str, ...]
    """One for each answer."""
    question: str = ""

    def content(self) -> str:
        return "\n".join(side.content() for side in self.sides)

    def identity(self) -> str:
        prompt, *answers = (side.identity() for side in self.sides)
        return prompt + "".join(
            f"\n{verdict}\n{answer}" for verdict, answer in zip(self.verdicts, answers, strict=True)
        )

    def prompts(self) -> tuple[str, str]:
        question, whole = self.sides[0].prompts()
        return self.question or question.strip(), whole.strip()

    def parts(self) -> Parts:
        setting, *asked = self.sides[0].parts()
        answers = {verdict: side.content() for verdict, side in zip(self.verdicts, self.sides[1:], strict=True)}
        return Parts(setting, "\n".join(asked), answers.get("chosen", ""), answers.get("rejected", ""))


@dataclass(slots=True, kw_only=True)
class RenderedChatExchange(RenderedExchange):
    is_chat: ClassVar[bool] = True


class ExchangeKind(PromptedKind):
    has_token_output = False
    own_keys: ClassVar[tuple[str, ...]] = ("prompt_format", "separator")

    @classmethod
    def presets(cls, entry: "Entry") -> dict[str, object]:
        """A record that is cut would mean something else. The trainer adds end tokens, and no separator."""
        separator = entry.separator if "separator" in entry.model_fields_set else ""
        return {"overlong": "drop", "append_eod": False, "separator": separator}

    @classmethod
    def key(cls, entry: "Entry") -> list[object]:
        options = entry.prompt_format, entry.separator, entry.loss_mask, entry.system_field
        return [cls.name, _VERSION, TURNS_VERSION, *options]

    @abstractmethod
    def _sides(self, line: int, record: Record) -> list[Any]:
        """Read the prompt and then each answer. The prompt is empty if the answers start with it."""

    @abstractmethod
    def _verdicts(self, line: int, record: Record) -> tuple[str, ...]:
        """Call each answer `chosen` or `rejected`."""

    def render(self, line: int, record: Record) -> RenderedText:
        verdicts, written = self._verdicts(line, record), self._sides(line, record)
        exchange = self._exchange(line, record, *written)
        self._note_doubts(line, record, *written)
        if isinstance(exchange, ChatExchange):
            return self._as_chat(line, exchange, verdicts)
        prompt, answers, question = exchange
        if answers and _are_run_together(prompt, answers[0]):
            self.tally.note("run_together", line)
        sides = [RenderedText(line, side) for side in (prompt, *answers)]
        preferred = self._preferred(len(prompt), answers, verdicts)
        text = prompt + "\n".join(answers)  # so that no token spans two answers
        if _starts_with_turn(prompt):
            question = turns_of(prompt.lstrip())[0]["content"].strip()
        return RenderedExchange(line, text, preferred, sides=sides, verdicts=verdicts, question=question)

    def columns(self, line: int, record: Record) -> Record:
        exchange = self._exchange(line, record, *self._sides(line, record))
        if isinstance(exchange, TextExchange):
            return dict(zip(self.column_names, map(self.flattened, [exchange.prompt, *exchange.answers]), strict=False))
        conversations, start = exchange
        columns = self._conversations.chat_columns(conversations[0], prompt=slice(start))
        for name, adapted in zip(self.column_names[1:], conversations, strict=False):
            columns |= self._conversations.chat_columns(adapted, **{name: slice(start, None)})
        return columns

    def _side(self, line: int, record: Record, field: str) -> Any:
        """ShareGPT's answers are single messages, which a table holds as JSON text."""
        side = super()._side(line, record, field)
        if isinstance(side, str) and side.startswith("{") and self.recipe.content_type != "text":
            parsed = parsed_if_json(side)
            if is_message(parsed) and ("content" in parsed or "value" in parsed):
                return parsed
        return side

    def _as_chat(self, line: int, exchange: ChatExchange, verdicts: tuple[str, ...]) -> RenderedExchange:
        conversations, start = exchange
        texts = [
            rendering.text for rendering in self._conversations.render_each(line, conversations, finds_turns=False)
        ]
        prompt, answers = conversations[0].as_prompt(start), []
        sides = [_part_of(line, conversations[0], slice(start))]
        if verdicts:
            prompt = functools.reduce(shared_start, texts, prompt)
            answers = [text[len(prompt) :] for text in texts]
            sides += [_part_of(line, adapted, slice(start, None)) for adapted in conversations]
        preferred = self._preferred(len(prompt), answers, verdicts)
        return RenderedChatExchange(line, prompt + "".join(answers), preferred, sides=sides, verdicts=verdicts)

    def _preferred(self, start: int, answers: list[str], verdicts: tuple[str, ...]) -> list[Span] | None:
        if not answers or not self.recipe.loss_mask:
            return None
        return [(start, start + len(answers[0]))] if verdicts[0] == "chosen" else []

    def _exchange(self, line: int, record: Record, prompt: Any, *answers: Any) -> TextExchange | ChatExchange:
        """Put a prompt together with its answers."""
        refuse_blank(*answers)
        if self._is_chat(prompt, *answers):
            return self._checked(line, self._as_conversations(record, prompt, answers))
        refuse_blank(prompt)
        return TextExchange(prompt + self.recipe.separator, list(answers), question=prompt.strip())

    def _as_conversations(self, record: Record, prompt: Any, answers: Sequence[Any]) -> ChatExchange:
        asked = prompt_messages(prompt) if prompt else []
        if _awaits_turn(prompt):  # the space belongs to the mark
            answers = [answer.removeprefix(" ") if isinstance(answer, str) else answer for answer in answers]
        answered = [as_messages(answer, "assistant") for answer in answers]
        conversations = []
        for messages in answered:
            is_whole = opens_conversation(messages) and (isinstance(prompt, str) or messages[: len(asked)] == asked)
            conversations.append(self._conversations.adapt(record, messages if is_whole else asked + messages))
        if asked and not any(map(opens_conversation, answered)):
            return ChatExchange(conversations, len(self._conversations.adapt(record, asked).messages))
        return ChatExchange(conversations, _shared_messages(conversations))

    @staticmethod
    def _checked(line: int, exchange: ChatExchange) -> ChatExchange:
        conversations, start = exchange
        for adapted in conversations:
            roles = [message["role"] for message in adapted.messages]
            if "user" not in roles[:start]:
                raise BadRecordError("no turn of the user comes before the answer; name it with `prompt_field`")
            if roles[start : start + 1] != ["assistant"]:
                raise BadRecordError("the answers do not all start with the assistant's turn, after the same prompt")
            if not _part_of(line, adapted, slice(start, None)).content():
                raise DroppedRecordError("empty")
        return exchange


def refuse_blank(*sides: Any) -> None:
    if not all(side.strip() if isinstance(side, str) else side for side in sides):
        raise DroppedRecordError("empty")


def turns_of(text: str) -> list[Message]:
    """Read a conversation that is written as one text. What stands before its first mark is taken for an answer."""
    before, *marked = _TURN_MARK.split(text)
    turns = [{"role": "assistant", "content": before}] if before.strip() else []
    for speaker, said in zip(marked[::2], marked[1::2], strict=True):
        turns.append({"role": "user" if speaker == "Human" else "assistant", "content": said})
    return turns or [{"role": "assistant", "content": text}]


def prompt_messages(prompt: Any) -> list[Any]:
    return turns_of(prompt.strip())[:-1] if _awaits_turn(prompt) else as_messages(prompt, "user")


def _starts_with_turn(prompt: str) -> bool:
    return prompt.lstrip().startswith("Human:")


def _awaits_turn(prompt: Any) -> bool:
    """Tell whether a prompt is a conversation in one text, up to the mark of its answer."""
    return isinstance(prompt, str) and _starts_with_turn(prompt) and prompt.rstrip().endswith(ANSWER_MARK)


def _shared_messages(conversations: list[Adapted]) -> int:
    """Count the messages that all start with. Each keeps at least one for its answer."""
    count = 0
    for first, *others in zip(*(adapted.messages[:-1] for adapted in conversations), strict=False):
        if any(other != first for other in others):
            break
        count += 1
    return count


def _part_of(line: int, adapted: Adapted, numbers: slice) -> RenderedText:
    """Give some messages as a conversation of their own. The tools go with the first."""
    whole = adapted.conversation
    part = Conversation(whole.messages[numbers])
    if not numbers.start:
        part.tools, part.template_variables = whole.tools, whole.template_variables
    return RenderedConversation(line, "", conversation=part)


def _are_run_together(prompt: str, answer: str) -> bool:
    seam = prompt[-1:] + answer[:1]
    return len(seam.strip()) == 2 and seam.isascii()
