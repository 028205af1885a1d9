"""Decides which exports a blend gets, so that its loss masks, prompts and preferences reach a trainer."""

from collections.abc import Iterable, Mapping

from tokenblend.documents.findings import UNTRAINED_TURN
from tokenblend.documents.kinds import RECORD_KINDS
from tokenblend.errors import BlendFileError, DataError
from tokenblend.export.trainers import carries_masks, main_outputs
from tokenblend.selection.recording import TokenizedSource
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import DEFAULT_FOR_MASKS
from tokenblend.store.options import Recipe

RECORDS = "records"


def exports_of(spec: Spec, sources: Iterable[TokenizedSource]) -> list[str]:
    sources = list(sources)
    is_all_masked = all(source.record.masked for source in sources if source.record.counts.tokens)
    return exports_for(spec, [source.resolved for source in sources], is_all_masked)


def exports_for(spec: Spec, sources: Iterable[ResolvedSource], is_all_masked: bool) -> list[str]:
    """Give those that the blend names. Without `outputs`, give the one that its sources call for, if any."""
    if "outputs" in spec.blend.model_fields_set:
        return spec.blend.outputs.exports
    if not all(source.recipe.has_token_output for source in sources):
        return [RECORDS]
    return [DEFAULT_FOR_MASKS] if is_all_masked else []


def refuse_tokens_of_records(spec: Spec, recipes: Mapping[str, Recipe]) -> None:
    """Stop if the tokens of prompts or of judged answers would be trained on, or shown to a teacher."""
    blend = spec.blend
    named = blend.outputs.given("megatron", *blend.outputs.exports) if "outputs" in blend.model_fields_set else []
    of_tokens = [name for name in named if name != RECORDS]
    for name, recipe in recipes.items():
        if recipe.has_token_output:
            continue
        holds = f"{name} holds {RECORD_KINDS[recipe.kind].described}"
        otherwise = "To fine-tune on tokens, name only `prompt_field` and `response_field`."
        if of_tokens:
            raise BlendFileError(
                f"{holds}, and `{of_tokens[0]}` has only tokens to train on. Write `outputs: [records]`. {otherwise}"
            )
        if blend.teacher:
            raise BlendFileError(
                f"{holds}, and a `teacher` predicts only tokens to train on. Remove `teacher`, and give the model to "
                f"the trainer that reads the `records`. {otherwise}"
            )


def refuse_lost_masks(spec: Spec, sources: Mapping[str, TokenizedSource]) -> None:
    """Stop if the blend or its records ask for a mask, and no output carries one."""
    if carries_masks(main_outputs(spec.blend, exports_of(spec, sources.values()))):
        return
    for name, tokenized in sources.items():
        source = tokenized.record
        if not (source.masked and source.counts.tokens and tokenized.resolved.recipe.has_token_output):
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
