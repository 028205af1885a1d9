"""What the kinds that have a prompt share: reading its field, and watching the fields beside it."""

from typing import Any, ClassVar

from tokenblend.documents.chat.conversations import system_fields
from tokenblend.documents.kinds.conversation import ConversationKind
from tokenblend.documents.kinds.kind import Record, RecordKind, as_text
from tokenblend.documents.kinds.text import note_lookalike
from tokenblend.documents.prompt_parts import (
    OPTION_FIELDS,
    PROMPT_PARTS,
    SYSTEM_FIELDS,
    are_options_left_out,
    is_left_out,
    option_columns,
    part_shape,
)
from tokenblend.documents.records import JSON_MESSAGES, is_message, leaves
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

_OPTION_FIELDS = frozenset(OPTION_FIELDS)


class PromptedKind(RecordKind):
    """A prompt and each answer to it are the record's sides. A side is a text, a message or a list of messages."""

    beside: ClassVar[tuple[str, ...]] = (*PROMPT_PARTS, *OPTION_FIELDS)

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        super().__init__(recipe, tally)
        self._conversations = ConversationKind(recipe, tally)
        self._system_fields = system_fields(recipe.chat)
        self._read = {field.split(".")[0] for field in recipe.read_fields}
        unwatched = set(SYSTEM_FIELDS) - set(self._system_fields)
        self._prompt_parts = frozenset(PROMPT_PARTS) - self._read - unwatched

    def _side(self, line: int, record: Record, field: str) -> Any:
        """Read one side. A number counts as a text."""
        value = self.value(line, record, field, may_be_text=True)
        first = value[0] if isinstance(value, list) and value else value
        if value == [] or is_message(first):
            return value
        return str(value) if type(value) in (int, float) else as_text(field, value)

    def _is_chat(self, *sides: Any) -> bool:
        return self.recipe.prompt_format == "chat" or not all(isinstance(side, str) for side in sides)

    def _note_doubts(self, line: int, record: Record, prompt: Any, *answers: Any) -> None:
        """Note what the prompt leaves out, and the texts that look like conversations."""
        is_chat = self._is_chat(prompt, *answers)
        if "prompt_template" not in self.templates and not self.recipe.reads_export:
            self._note_unread(line, record, prompt, answers[0] if answers else "", is_chat)
        texts = [side for side in (prompt, *answers) if isinstance(side, str)]
        if not is_chat:
            note_lookalike(line, texts, self.recipe, self.tally)
        elif self.recipe.content_type == "auto" and any(map(JSON_MESSAGES.match, texts)):
            self.tally.note("json_messages", line)

    def _note_unread(self, line: int, record: Record, prompt: Any, response: Any, is_chat: bool) -> None:
        """Note the fields that belong to the prompt, and that it leaves out."""
        fields = self._prompt_parts.intersection(record).difference(self._system_fields if is_chat else ())
        options = [] if _OPTION_FIELDS.isdisjoint(record) else option_columns(record, self.recipe.read_fields)
        if not fields and not options:
            return
        said = "\n".join(leaves([prompt, None if isinstance(response, str) else response]))
        shapes = {}
        for field in sorted(fields):
            # A CSV column matches in any case, so it comes under both spellings.
            is_copy = field != field.lower() and record.get(field.lower()) == record[field]
            if not is_copy and is_left_out(field, record[field], said, response):
                shapes[field] = part_shape(field, record[field])
        if options and are_options_left_out([record[field] for field in options], said, response):
            shapes |= dict.fromkeys(options, "numbered" if str(response).isdigit() else "lettered")
        for field, shape in shapes.items():
            finding = f"unread_field:{field}:{shape}" if isinstance(prompt, str) else f"unread_beside_turns:{field}"
            self.tally.note(finding, line, self.recipe.fields[0])


def as_messages(side: Any, role: str) -> list[Any]:
    if isinstance(side, str):
        return [{"role": role, "content": side}]
    return side if isinstance(side, list) else [side]


def opens_conversation(messages: list[Any]) -> bool:
    """Tell whether an answer's messages begin with a prompt, which preference data often repeats there."""
    return messages[0].get("role", messages[0].get("from")) in ("system", "user", "human")
