"""The kinds of record. Each finds its fields, renders a record to a text, and says what its id is made of."""

from typing import TYPE_CHECKING

from tokenblend.documents.kinds.conversation import ConversationKind
from tokenblend.documents.kinds.kind import RecordKind
from tokenblend.documents.kinds.labelled import LabelledKind
from tokenblend.documents.kinds.pair import PairKind
from tokenblend.documents.kinds.preference import PreferenceKind
from tokenblend.documents.kinds.prompt import PromptKind
from tokenblend.documents.kinds.text import TextKind
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

RECORD_KINDS: dict[str, type[RecordKind]] = {
    kind.name: kind for kind in (PreferenceKind, LabelledKind, PairKind, PromptKind, ConversationKind, TextKind)
}
"""A source has the first of these that its keys ask for."""


def kind_of(entry: "Entry") -> type[RecordKind]:
    return next(kind for kind in RECORD_KINDS.values() if kind.is_asked_for(entry))


def renderer_for(recipe: Recipe, tally: Tally) -> RecordKind:
    """Give what renders one segment of a source, and counts in `tally` what happens to its records."""
    return RECORD_KINDS[recipe.kind](recipe, tally)


def contents_of(data: bytes | TokenRows, recipe: Recipe, tally: Tally) -> dict[int, str]:
    """Give the content of each record of a segment that can be a document, by line."""
    assert isinstance(data, bytes)
    renderer = renderer_for(recipe, tally)
    if texts := renderer.texts_at_once(data):
        return dict(enumerate(texts))
    return {rendered.line: rendered.content() for rendered in renderer.render_all(data)}
