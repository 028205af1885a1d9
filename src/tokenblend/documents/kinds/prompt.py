"""A prompt alone, for trainers whose model writes the answers: on-policy distillation and reinforcement learning."""

from typing import Any

from tokenblend.documents.kinds.exchange import ChatExchange, ExchangeKind, TextExchange, prompt_messages, refuse_blank
from tokenblend.documents.kinds.kind import Record
from tokenblend.documents.records import BadRecordError


class PromptKind(ExchangeKind):
    name = "prompt"
    described = "prompts alone"
    parts = ("prompt",)
    column_names = ("prompt",)
    own_keys = ("prompt_format",)

    def _verdicts(self, line: int, record: Record) -> tuple[str, ...]:
        return ()

    def _sides(self, line: int, record: Record) -> list[Any]:
        return [self._side(line, record, self.recipe.fields[0])]

    def _exchange(self, line: int, record: Record, prompt: Any, *answers: Any) -> TextExchange | ChatExchange:
        refuse_blank(prompt)
        if not self._is_chat(prompt):
            return TextExchange(prompt, [])
        adapted = self._conversations.adapt(record, prompt_messages(prompt))
        roles = [message["role"] for message in adapted.messages]
        if "user" not in roles:
            raise BadRecordError("the prompt has no turn of the user")
        if roles[-1] == "assistant":  # a trainer would show the model its answer, and have it go on from there
            after_question = len(roles) - roles[::-1].index("user")
            del adapted.messages[after_question:], adapted.conversation.messages[after_question:]
            self.tally.note("answered_prompt", line)
        return ChatExchange([adapted], len(adapted.messages))
