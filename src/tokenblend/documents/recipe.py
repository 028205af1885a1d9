"""From a source's keys to the options that its workers follow."""

from pathlib import Path

import msgspec

from tokenblend.documents.chat.conversations import FUNCTIONS_FIELD, KWARGS_FIELD, system_fields
from tokenblend.documents.kinds import kind_of
from tokenblend.documents.record_templates import compile_record_template
from tokenblend.documents.records import CONVERSATION_FIELDS
from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.errors import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Entry
from tokenblend.spec.tree import Source
from tokenblend.store.columns import columns_to_compute
from tokenblend.store.options import ChatRecipe, Mapper, Reading, Recipe
from tokenblend.store.prefixes import dtype_for
from tokenblend.store.tokenizers import BACKEND

GPT2_END_ID = 50256


def make_recipe(source: Source, spec: Spec, pinned: PinnedTokenizer) -> Recipe:
    kind, tokenizer = kind_of(source.entry), pinned.tokenizer
    entry = source.entry.model_copy(update=kind.presets(source.entry))
    engine = tokenizer.engine
    if spec.blend.engine == "reference" and engine not in EXACT_BY_DEFINITION:
        engine = "tokenizers"
    if engine == "transformers" and spec.blend.trust_remote_code:
        engine = "remote_code"
    # Megatron's own tools leave a margin below 65,536.
    dtype = "<i4" if entry.compat and tokenizer.highest_id + 1 >= 65_500 else dtype_for(tokenizer.highest_id)
    fields, templates, read_fields = _fields_of(entry, kind.parts_of(entry))
    return Recipe(
        tokenizer_key=tokenizer.key,
        highest_id=tokenizer.highest_id,
        dtype=dtype,
        kind=kind.name,
        kind_key=kind.key(entry),
        has_plain_texts=kind.has_plain_texts,
        has_token_output=kind.has_token_output,
        fields=fields,
        record_templates=templates,
        read_fields=(*read_fields, source.id_field) if source.id_field else read_fields,
        id_field=source.id_field,
        content_type=entry.content_type,
        json_fields=tuple(field for field in fields if field in CONVERSATION_FIELDS and entry.content_type == "auto"),
        prompt_format=entry.prompt_format,
        separator=entry.separator,
        prefix_ids=tokenizer.prefix_ids if entry.add_bos else (),
        suffix_ids=tokenizer.suffix_ids if entry.append_eod or entry.compat else (),
        eod_id=_required_eod_id(pinned, entry.eod_token) if entry.append_eod else None,
        parse_special_tokens=entry.parse_special_tokens,
        flatten_newlines=entry.flatten_newlines,
        keep_empty=entry.keep_empty,
        loss_mask=entry.loss_mask,
        columns=columns_to_compute(entry),
        max_document_tokens=entry.max_document_tokens,
        overlong=entry.overlong,
        compat=entry.compat,
        shard_format=entry.format if entry.format in ("llmc", "megatron") else None,
        chat=ChatRecipe(
            templates={"default": _template_text(entry.chat_template)}
            if entry.chat_template
            else tokenizer.chat_templates,
            variables=tokenizer.special_tokens,
            reasoning_content=entry.reasoning_content,
            tools_field=entry.tools_field,
            system_fields=None if entry.system_field is None else tuple(entry.system_field),
            kwargs=entry.chat_template_kwargs,
            unrendered=entry.unrendered,
        ),
        tokenizer_folder=pinned.folder,
        engine=engine,
    )


def _fields_of(entry: Entry, parts: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, str], tuple[str, ...]]:
    """Give where each part comes from, the templates among those, and the fields that they all read."""
    fields: list[str] = []
    templates: dict[str, str] = {}
    read: list[str] = []
    for part in parts:
        key = f"{part}_template"
        if template := getattr(entry, key):
            fields.append(key)
            templates[key] = template
            read += compile_record_template(template, key).fields
        else:
            fields.append(getattr(entry, f"{part}_field"))
            read.append(fields[-1])
    return tuple(fields), templates, tuple(dict.fromkeys(read))


def make_reading(
    entry: Entry, recipe: Recipe, shard_tokenizer: PinnedTokenizer | None, mapper: Mapper | None
) -> Reading:
    maker = shard_tokenizer if entry.format == "llmc" else None
    fields = recipe.required_fields
    beside = (*system_fields(recipe.chat), KWARGS_FIELD, FUNCTIONS_FIELD, *kind_of(entry).beside)
    is_read = {entry.tools_field, *recipe.read_fields, *(field.split(".")[0] for field in fields)}
    return Reading(
        fields=fields,
        template_fields=tuple(field for field in recipe.read_fields if field not in fields),
        beside=tuple(field for field in dict.fromkeys(beside) if field not in is_read and not mapper),
        content_field=recipe.content_field,
        records_field=entry.records_field,
        tools_field=entry.tools_field,
        format=entry.format,
        encoding=entry.encoding,
        text_unit=entry.text_unit,
        delimiter_id=delimiter_id(maker, entry.eod_token) if maker else GPT2_END_ID,
        gpt2_implied=entry.tokenized_with is None,
        quoted=entry.quoted if "quoted" in entry.model_fields_set else None,
        map=mapper or msgspec.UNSET,
    )


def eod_id(pinned: PinnedTokenizer, eod_token: str | None) -> int | None:
    if eod_token is None:
        return pinned.tokenizer.eod_id
    found = pinned.tokenizer.added_tokens.get(eod_token)
    if found is None:
        from tokenizers import Tokenizer

        backend = Folder(pinned.folder).read_if_there(BACKEND)
        found = Tokenizer.from_buffer(backend).token_to_id(eod_token) if backend else None
    if found is None:
        raise BlendFileError(f"`eod_token`: {pinned.name} has no token {eod_token!r}. Name one of its special tokens.")
    return found


def _required_eod_id(pinned: PinnedTokenizer, eod_token: str | None) -> int:
    found = eod_id(pinned, eod_token)
    if found is None:
        examples = ", ".join(map(repr, list(pinned.tokenizer.added_tokens)[:5])) or "none"
        raise BlendFileError(
            f"`tokenizer`: {pinned.name} names no EOS token. Set `eod_token` to the token that should end a "
            f"document (its added tokens: {examples})."
        )
    return found


def delimiter_id(pinned: PinnedTokenizer, eod_token: str | None) -> int:
    """What starts a document in llm.c's shards: the BOS of a tokenizer that adds one, else the end token."""
    prefix = pinned.tokenizer.prefix_ids
    return prefix[0] if prefix and not eod_token else _required_eod_id(pinned, eod_token)


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BlendFileError(f"`chat_template` is neither a Jinja template nor a readable file: {error}") from None
