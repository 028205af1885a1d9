"""Decides which exports a blend gets, so that its loss masks reach a trainer."""

from collections.abc import Mapping

from tokenblend.documents.findings import UNTRAINED_TURN
from tokenblend.errors import DataError
from tokenblend.export.formats.format import format_class
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import DEFAULT_FOR_MASKS
from tokenblend.store.records import Tokenized


def exports_of(spec: Spec, sources: Mapping[str, Tokenized]) -> list[str]:
    return exports_for(spec, all(source.masked for source in sources.values() if source.counts.tokens))


def exports_for(spec: Spec, is_all_masked: bool) -> list[str]:
    """Give those that the blend names. Without `outputs`, a blend of masked sources alone gets `hf`."""
    if is_all_masked and "outputs" not in spec.blend.model_fields_set:
        return [DEFAULT_FOR_MASKS]
    return spec.blend.outputs.exports


def refuse_lost_masks(spec: Spec, sources: Mapping[str, Tokenized]) -> None:
    """Stop if the blend or its records ask for a mask, and no output carries one."""
    if any(format_class(name).carries_masks() for name in exports_of(spec, sources)):
        return
    for name, source in sources.items():
        if not (source.masked and source.counts.tokens):
            continue
        marked = next((finding for finding in source.findings if finding.kind == UNTRAINED_TURN), None)
        if marked:
            asked = f"marks turns as not to be trained on (first: {marked.first.place(marked.first.file)})"
        elif "loss_mask" in spec.sources[name].entry.model_fields_set:
            asked = "has `loss_mask: true`"
        else:
            continue
        raise DataError(
            f"{name} {asked}, and no output carries a loss mask, so every token would be trained on. Add one that "
            "does, as in `outputs: [hf]`. To train on every token, set `loss_mask: false`."
        )
