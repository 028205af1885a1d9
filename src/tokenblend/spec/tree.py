"""The entries of a blend as a tree of weighted groups and fully specified sources."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from tokenblend.errors import BlendFileError, redact
from tokenblend.spec.mistakes import dotted
from tokenblend.spec.model import Blend, Entry
from tokenblend.spec.scores import split_where, unknown_score
from tokenblend.spec.source_options import RIVAL_KEYS, SourceOptions
from tokenblend.spec.yaml_text import Place
from tokenblend.wording import did_you_mean

_DATA_SUFFIXES = re.compile(r"(\.(jsonl?|ndjson|parquet|pq|arrow|[ct]sv|txt|bin|idx|gz|zstd?|xz|bz2))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    weight: Decimal | None
    entry: Entry
    """With inherited keys and the `compat` preset filled in."""
    own_keys: frozenset[str] = frozenset()
    """Those that stand on the source itself."""
    whole_where: str | None = None
    score_where: str | None = None
    """Of the whole `where`, the entry has what fields alone can tell, and this is the rest."""
    is_mixed: bool = False
    """Whether it is an export of another blend, whose order and repeats are meant."""
    id_field: str | None = None
    kept_fields: tuple[str, ...] = ()
    """The `fields` of that export, which a `records` output keeps unless it names its own."""

    @property
    def label(self) -> str:
        """A readable folder name for the input. It ignores `name`, so that renaming a source copies nothing."""
        return input_label(self.entry)


@dataclass(frozen=True)
class Group:
    name: str
    weight: Decimal | None
    temperature: float | None
    members: list["Group | Source"]
    own_weight: Decimal | None = None
    """That of its entry, which `weights` may overrule."""
    place: Place = ("sources",)

    def leaves(self) -> Iterator[Source]:
        for member in self.members:
            yield from member.leaves() if isinstance(member, Group) else [member]

    def in_use(self) -> "Group":
        """Leave out what has the weight 0, and the groups that this empties."""
        members = (one.in_use() if isinstance(one, Group) else one for one in self.members if one.weight != 0)
        return replace(self, members=[one for one in members if not isinstance(one, Group) or one.members])

    def sources_by_name(self) -> dict[str, list[str]]:
        """The sources that each name below stands for: a source for itself, and a group for all that it holds."""
        found: dict[str, list[str]] = {}
        for member in self.members:
            if isinstance(member, Group):
                found |= {member.name: [source.name for source in member.leaves()]} | member.sources_by_name()
            else:
                found[member.name] = [member.name]
        return found


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._=-]+", "-", text.replace("/", "--")).strip("-.")[:80] or "data"


def input_label(entry: Entry) -> str:
    if entry.hf_dataset:
        dataset = entry.hf_dataset.rsplit("/", 1)[-1] if entry.hf_dataset.startswith("/") else entry.hf_dataset
        parts = [dataset, entry.config, entry.split, _stem(entry.files[0]) if entry.files else None]
        return slug("_".join(filter(None, parts)))
    return slug(_stem(entry.path[0])) if entry.path else "group"


def input_names(entry: Entry) -> list[str]:
    """List all the names that lead to the input, of which its label has only the last."""
    if entry.hf_dataset:
        files = _stems(entry.files[0]) if entry.files else []
        return [redact(entry.hf_dataset), entry.config or "", entry.split or "", *files]
    return _stems(entry.path[0]) if entry.path else []


def _stem(path: str) -> str:
    return "".join(_stems(path)[-1:])


def _stems(path: str) -> list[str]:
    """The components that say something once globs and extensions are gone."""
    path = redact(path).split("?***")[0]
    stems = (re.sub(r"[*?]|\[.*?\]", "", _DATA_SUFFIXES.sub("", part.removesuffix(".*"))) for part in path.split("/"))
    return [stem.strip("_-.") for stem in stems if stem.strip("_-.")]


def build_tree(blend: Blend, locate: Callable[[Place], str]) -> Group:
    """Build the tree of all entries, those at weight 0 included."""
    builder = _TreeBuilder(blend, locate)
    members = builder.members(blend.sources, _options_set_in(blend), ("sources",))
    return reweighted(Group("", None, blend.temperature, members), blend.weights, locate)


def build_benchmarks(blend: Blend, locate: Callable[[Place], str]) -> list[Source]:
    builder = _TreeBuilder(blend.model_copy(update={"sources": blend.decontaminate, "scores": {}}), locate)
    members = builder.members(list(blend.decontaminate), {}, ("decontaminate",))
    return list(Group("", None, None, members).in_use().leaves())


def reweighted(root: Group, weights: Mapping[str, Decimal], locate: Callable[[Place], str]) -> Group:
    """Give the entries their own weights, or those in `weights`. The trees of stages and variants share the entries."""
    unused = set(weights)

    def weigh(node: Group | Source) -> Group | Source:
        unused.discard(node.name)
        if isinstance(node, Source):
            return replace(node, weight=weights.get(node.name, node.entry.weight))
        return replace(weigh_members(node), weight=weights.get(node.name, node.own_weight))

    def weigh_members(group: Group) -> Group:
        group = replace(group, members=list(map(weigh, group.members)))
        if problem := _weights_problem(group, weights):
            raise _mistake(locate, group.place, problem)
        return group

    root = weigh_members(root)
    for name in unused:
        hint = did_you_mean(name, sorted(root.sources_by_name()), "names")
        raise BlendFileError(f"{locate(('weights', name))}: `weights` names `{name}`, which is no source. {hint}")
    if not root.in_use().members:
        raise _mistake(locate, root.place, "every weight is 0. Give at least one source a positive weight")
    return root


def _weights_problem(group: Group, weights: Mapping[str, Decimal]) -> str | None:
    kept = group.in_use().members
    unweighted = [one.name for one in kept if one.weight is None]
    if 0 < len(unweighted) < len(kept):
        return f"`{unweighted[0]}` has no `weight` but its siblings do. Give it one, or none to weigh by size"
    if group.temperature and not unweighted and any(one.name not in weights for one in kept):
        return "`temperature` shapes weights by size. Remove it (`temperature: null` in a variant), or each `weight`"
    return None


def _mistake(locate: Callable[[Place], str], place: Place, text: str) -> BlendFileError:
    return BlendFileError(f"{locate(place)}: `{dotted(place)}`: {text}.")


def _options_set_in(section: SourceOptions) -> dict[str, Any]:
    return {key: getattr(section, key) for key in section.model_fields_set & SourceOptions.model_fields.keys()}


def _inherit(inherited: dict[str, Any], entry: Entry) -> dict[str, Any]:
    own = _options_set_in(entry)
    replaced = {rival for key, rivals in RIVAL_KEYS.items() if own.get(key) for rival in rivals}
    replaced -= {"content_field"}  # the others overrule it anyway, and `compat` reads it
    return {key: value for key, value in inherited.items() if key not in replaced} | own


def _preset(options: dict[str, Any]) -> dict[str, Any]:
    like_both = {"parse_special_tokens": True, "keep_empty": True, "loss_mask": False, "unrendered": "keep"}
    if options.get("compat") != "modelopt":
        return like_both if options.get("compat") else {}
    field = options.get("content_field", "text")
    return like_both | {
        "append_eod": field == "text",
        "flatten_newlines": field == "text",
        "reasoning_content": "inline" if field == "messages" else "strip",
        "max_document_tokens": 256_000,
    }


def _parts_problem(entry: Entry) -> str | None:
    """Say why the parts that a source names make no kind of record."""
    names = entry.names_part
    if names("response") and not names("prompt"):
        return "`response_field` needs `prompt_field`, or its template"
    if names("chosen") != names("rejected"):
        return "give both `chosen_field` and `rejected_field` (or their templates), or neither"
    if names("chosen") and (names("response") or names("label")):
        return "a preference pair has no `response_field` or `label_field`. Remove that, or the pair's keys"
    if names("label") and names("prompt") and not names("response"):
        return "`label_field` judges an answer. Add `response_field`, or name whole conversations with `content_field`"
    return None


def _declared_names(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        yield from [entry.name] if entry.name else []
        yield from _declared_names(entry.sources or [])


class _TreeBuilder:
    def __init__(self, blend: Blend, locate: Callable[[Place], str]) -> None:
        self.locate, self.score_names = locate, list(blend.scores)
        self.declared = set(_declared_names(blend.sources))
        self.derived: Counter[str] = Counter()
        self.names: set[str] = set()

    def mistake(self, place: Place, text: str) -> BlendFileError:
        return _mistake(self.locate, place, text)

    def members(self, entries: list[Entry], inherited: dict[str, Any], place: Place) -> list[Group | Source]:
        return [self.node(entry, _inherit(inherited, entry), (*place, number)) for number, entry in enumerate(entries)]

    def node(self, entry: Entry, options: dict[str, Any], place: Place) -> Group | Source:
        name, weight = self.claim_name(entry, place), entry.weight
        if entry.sources:
            members = self.members(entry.sources, options, (*place, "sources"))
            return Group(name, weight, entry.temperature, members, weight, place)
        if entry.each:
            expanded = [self.expand(entry, name, value, share, place) for value, share in entry.each.items()]
            members = [self.node(one, _inherit(options, one), place) for one in expanded]
            return Group(name, weight, entry.temperature, members, weight, place)
        filled = entry.model_copy(update=_preset(options) | options)
        self.check(filled, place)
        whole_where, score_where = filled.where, None
        if whole_where and self.score_names:  # without any, `scores` may be a field
            field_where, score_where = split_where(whole_where)
            filled = filled.model_copy(update={"where": field_where})
        return Source(name, weight, filled, frozenset(entry.model_fields_set), whole_where, score_where)

    def claim_name(self, entry: Entry, place: Place) -> str:
        name = entry.name
        while name is None or (not entry.name and (name in self.names or name in self.declared)):
            label = input_label(entry)
            self.derived[label] += 1
            name = label if self.derived[label] == 1 else f"{label}-{self.derived[label]}"
        if name in self.names:
            raise self.mistake((*place, "name"), f"two sources are named `{name}`. Rename one")
        self.names.add(name)
        return name

    def expand(self, entry: Entry, name: str, value: str, weight: Decimal | None, place: Place) -> Entry:
        def fill(item: Any) -> Any:
            if isinstance(item, list):
                return [fill(one) for one in item]
            if isinstance(item, dict):
                return {key: fill(one) for key, one in item.items()}
            return item.replace("{each}", value) if isinstance(item, str) else item

        keys = entry.model_dump(exclude_unset=True, exclude={"each", "temperature", "name", "weight"})
        if fill(keys) == keys:
            raise self.mistake(
                (*place, "each"), "no value holds `{each}`. Put it in `path`, `config`, `split` or `where`"
            )
        own = {"name": f"{name}-{value}", "weight": weight}
        if entry.where:  # the value stands between quotes there, and must stay text
            own["where"] = entry.where.replace("{each}", re.sub(r"""(['"\\])""", r"\\\1", value))
        return type(entry).model_validate(fill(keys) | own)

    def check(self, entry: Entry, place: Place) -> None:
        if problem := _parts_problem(entry):
            raise self.mistake(place, problem)
        for key, expression in {"where": entry.where, "keep_best": entry.keep_best and entry.keep_best.by}.items():
            if expression and self.score_names and (problem := unknown_score(expression, self.score_names)):
                raise self.mistake(place, f"`{key}` {problem}")
        if entry.validation and not entry.hf_dataset and (keys := entry.validation.given("split", "files")):
            raise self.mistake(place, f"`validation.{keys[0]}` needs `hf_dataset`. Use `validation: {{path: ...}}`")
        if entry.validation and entry.validation.split and entry.validation.split == entry.split:
            raise self.mistake(place, f"`{entry.split}` is both the training and the validation split. Change one")
        if entry.format not in ("llmc", "megatron") and (keys := entry.given("tokenized_with", "max_shards")):
            raise self.mistake(place, f"`{keys[0]}` is for token shards. Add `format: llmc` or `format: megatron`")
        for key in entry.given("map", "where", "keep_best") if entry.format in ("llmc", "megatron") else ():
            raise self.mistake(place, f"token shards have no fields for `{key}`. Set `{key}: null` on this source")
        if entry.format == "megatron" and not entry.tokenized_with:
            raise self.mistake(place, "Megatron files do not say which tokenizer made them. Add `tokenized_with`")
