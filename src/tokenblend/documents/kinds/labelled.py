"""An answer with a label that says whether it is desirable, as KTO reads it."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from tokenblend.documents.kinds.exchange import ExchangeKind
from tokenblend.documents.kinds.kind import Record
from tokenblend.documents.records import BadRecordError

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

LABEL_FIELDS = ("label", "kto_tag")
_BOOLEAN = TypeAdapter(bool)


def holds_labels(field: str, records: Collection[Record]) -> bool:
    """Tell whether a field is true or false throughout. 0 and 1 may be classes, unless they have KTO's names."""
    values = {str(record[field]).lower() for record in records if record.get(field) not in (None, "")}
    has_kto_names = field != "label" or any("completion" in record for record in records)
    return bool(values) and values <= {"true", "false", *(("0", "1") if has_kto_names else ())}


class LabelledKind(ExchangeKind):
    name = "labelled"
    described = "labelled answers"
    parts = ("prompt", "response", "label")
    column_names = ("prompt", "completion", "label")

    @classmethod
    def parts_of(cls, entry: "Entry") -> tuple[str, ...]:
        """The label of a whole conversation is that of its last turn."""
        return cls.parts if entry.names_part("prompt") else ("content", "label")

    @classmethod
    def titles(cls, has_marked_tokens: bool) -> tuple[str, ...]:
        return ("prompt", "completion, label true") if has_marked_tokens else ("prompt and completion, label false",)

    def columns(self, line: int, record: Record) -> Record:
        return super().columns(line, record) | {"label": self._label(line, record)}

    def _verdicts(self, line: int, record: Record) -> tuple[str, ...]:
        return ("chosen" if self._label(line, record) else "rejected",)

    def _label(self, line: int, record: Record) -> bool:
        field = self.recipe.fields[-1]
        label = self.value(line, record, field, may_be_text=True)
        try:
            return _BOOLEAN.validate_python(label.strip() if isinstance(label, str) else label)
        except ValidationError:
            raise BadRecordError(
                f"`{field}` is {ascii(label)[:40]}, not true or false; `label_template` can make one of those of it"
            ) from None

    def _sides(self, line: int, record: Record) -> list[Any]:
        *prompt, answer = (self._side(line, record, field) for field in self.recipe.fields[:-1])
        if not prompt and answer and isinstance(answer, str):
            raise BadRecordError("a text has a label and no prompt; name `prompt_field` and `response_field`")
        return [prompt[0] if prompt else "", answer]
