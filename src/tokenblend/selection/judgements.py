"""Keeps preference pairs and KTO's rows from becoming plain fine-tuning in silence."""

from collections.abc import Iterator

from tokenblend.errors import DataError
from tokenblend.selection.content_type import Sample
from tokenblend.selection.filters.where import fields_read_by
from tokenblend.spec.model import Benchmark, Entry
from tokenblend.store.options import Recipe


def ignored_label(entry: Entry, recipe: Recipe, sample: Sample) -> str | None:
    """Find a field that judges the source's answers, and of which the blend file says nothing."""
    has_chat = any(forms.keys() - {"text"} for forms in sample.forms.values()) or recipe.content_type == "messages"
    has_answers = recipe.has_token_output and recipe.has_turns(has_chat)
    if not has_answers or isinstance(entry, Benchmark) or "label_field" in entry.model_fields_set:
        return None
    read = {*recipe.read_fields, *(fields_read_by(entry.where) or ())}
    return next((field for field in sample.labels if field not in read), None)


def label_refusal(field: str) -> DataError:
    return DataError(
        f"`{field}` is true or false, as in KTO's data, and the answers that it calls false would be trained on too. "
        "Add one of these to the source:\n"
        f"  label_field: {field}  # keep each answer with its label, as `records`\n"
        f"  where: {field} == true  # train on the desirable answers alone\n"
        "  label_field: null  # it does not judge the answers"
    )


def ignored_rejections(entry: Entry, recipe: Recipe, sample: Sample) -> Iterator[str]:
    """Warn of preference pairs of which only the chosen answer is read."""
    if not recipe.has_token_output or isinstance(entry, Benchmark) or "rejected_field" in entry.model_fields_set:
        return
    for field in sample.rejected:
        if field not in recipe.read_fields:
            yield (
                f"Its records are preference pairs, and `{field}` is left out, so this is plain fine-tuning on the "
                "chosen answers. For pairs, name `chosen_field` and `rejected_field`. If that is meant, add "
                "`rejected_field: null`."
            )
