"""Records what a version was made from, and checks a locked run against that record."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from tokenblend.errors import DataError, TokenblendError
from tokenblend.export.merge import MergedSource
from tokenblend.fs.folder import Folder
from tokenblend.run.context import Context
from tokenblend.run.locked import Locked
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.source import ResolvedSource
from tokenblend.store import keys
from tokenblend.store.inputs import Header, TokenizerInputs, inputs_key, pack_inputs, record_functions
from tokenblend.store.manifest import ExportRecord, Manifest, SourceRecord
from tokenblend.store.origins import OriginBlock, read_block, read_origins
from tokenblend.wording import some_of

_MOST_NAMED = 20


@dataclass(frozen=True)
class RecordedInputs:
    key: str
    packed: bytes
    resolved: list[ResolvedSource]
    """The sources and the benchmarks that it lists."""
    code: dict[str, bytes]
    """The files of the user's functions, by their names in the version."""


def record_inputs(
    context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], replaced: Mapping[str, bytes]
) -> RecordedInputs:
    """`replaced` are the tokenizer's saved files that the version publishes otherwise."""
    spec = context.spec
    # A stage follows from those before it, and so from their sources too.
    stages = [spec.with_keys("", weights=spec.blend.weights | one.weights) for one in spec.blend.stages or []]
    read = {name for one in (spec, *stages) for name in one.sources}
    listed = blend.sources | {name: one.tokenized.resolved for name, one in merged.items()}  # a retry lists anew
    sources = [one for name, one in listed.items() if name in read and isinstance(one, ResolvedSource)]
    tokenizer = TokenizerInputs(
        blend.pinned.folder.rpartition("/")[2],
        blend.pinned.tokenizer,
        {name: data.decode() for name, data in sorted(replaced.items())},
    )
    names = spec.function_names(resolved.source for resolved in sources)
    functions, code = record_functions({name: context.functions[name] for name in names})
    header = Header(
        tokenizer,
        {one.source.name: one.recorded.inputs for one in sources},
        {one.source.name: one.recorded.inputs for one in blend.benchmarks},
        [f"{id:016x}" for id in np.frombuffer(blend.rules.packed_excluded, "<u8").tolist()],
        functions=functions or msgspec.UNSET,
        scorers={name: scorer.recorded for name, scorer in blend.rules.scorers.items()} or msgspec.UNSET,
    )
    resolved = [*sources, *blend.benchmarks]
    packed = pack_inputs(header, (files for one in resolved for files in one.recorded.lists))
    return RecordedInputs(inputs_key(header), packed, resolved, code)


def check_locked(locked: Locked, made: Manifest, inputs: Sequence[ResolvedSource]) -> list[str]:
    """Raise if the tokens differ, naming the files at fault. Gives warnings. `inputs` are sources and benchmarks."""
    if made.stage not in locked.versions:  # a stage before the one that was asked for
        return []
    _, recorded = locked.versions[made.stage]
    before, now = ({one.name: _content(one) for one in manifest.sources} for manifest in (recorded, made))
    if differing := [name for name in before | now if before.get(name) != now.get(name)]:
        lead = f"The tokens or weights of {some_of(differing)} are not those of version {recorded.version}."
        raise DataError("\n  ".join([lead, *_causes(locked, recorded, made, inputs)]))
    return [
        f"The tokens are those of version {recorded.version}, but the files of {name} have other bytes. Another "
        "release of tokenblend or of pyarrow wrote them then"
        + (
            ", or the teacher's predictions were computed again, and differ in their last bits."
            if made.teacher
            else "."
        )
        for name, export in recorded.exports.items()
        if name not in made.exports or _files(export) != _files(made.exports[name])
    ]


def _files(export: ExportRecord) -> object:
    return [shard.files for shard in export.shards]


def _content(source: SourceRecord) -> object:
    return keys.parts_key(source.train), keys.parts_key(source.valid), f"{source.weight:.12g}", source.drawn_tokens


def _causes(locked: Locked, recorded: Manifest, made: Manifest, inputs: Sequence[ResolvedSource]) -> Iterator[str]:
    written = {one: names for one, names in ((one.source.name, _written_since(locked, one)) for one in inputs) if names}
    changed = [file for name, files in written.items() for file in _with_other_chunks(recorded, made, name, files)]
    if changed:
        yield f"These files have other content: {some_of(changed, _MOST_NAMED)}. Restore them."
    elif suspects := [file for files in written.values() for file in files.values()]:
        yield (
            "These files have been written or replaced since, and at least one has changed: "
            f"{some_of(suspects, _MOST_NAMED)}. Restore them."
        )
    elif restore := list(_changed_for_functions(locked)):
        yield from restore
    else:
        yield "No input file has changed. Make it with the release of tokenblend that made it first."
        if locked.inputs.header.functions:
            yield "Or else one of its functions gives other results: it may be random, or read something else."


def _changed_for_functions(locked: Locked) -> Iterator[str]:
    for name, recorded in (locked.inputs.header.functions or {}).items():
        if changed := locked.pin_function(name).changed_since(recorded.without_sources):
            yield f"What {name} uses has changed or is gone: {some_of(changed, _MOST_NAMED)}. Restore that."


def _written_since(locked: Locked, resolved: ResolvedSource) -> dict[str, str]:
    """Find the files whose stamp is not the recorded one. Gives each one's place by its name."""
    if not (recorded := locked.recorded(resolved.source)):
        return {}
    listed = (file for listing in (resolved.listing, resolved.valid_listing) if listing for file in listing.files)
    return {
        f"{now.name}\0{now.size_bytes}": now.shown
        for then, file in zip(locked.inputs.all_files(recorded), listed, strict=True)
        for before, now in zip((then, *then.companions), (file, *file.companions), strict=True)
        if before.stamp != now.stamp
    }


def _with_other_chunks(recorded: Manifest, made: Manifest, source: str, written: Mapping[str, str]) -> list[str]:
    """Tell changed files from those that were only touched, if the version's origins can still be read."""
    with contextlib.suppress(TokenblendError, OSError):
        before = {place: key for place, key in _chunks(recorded, source) if place[0] in written}
        changed = (place[0] for place, key in _chunks(made, source) if before.get(place, key) != key)
        return [written[file] for file in dict.fromkeys(changed)]
    return []


def _chunks(manifest: Manifest, name: str) -> Iterator[tuple[tuple[str, str, int, int | None], str]]:
    """Yield the place and the key of each chunk that a source has documents of."""
    store = Folder(manifest.store)
    for source in manifest.sources:
        if source.name == name and source.origins and (origins := read_origins(store, source.origins)):
            for split, blocks in origins.blocks.items():
                for one in (
                    chunk for block in blocks for chunk in read_block(store, origins, block, OriginBlock).chunks
                ):
                    yield (f"{one.file.name}\0{one.file.size_bytes}", split, one.start_bytes, one.first_line), one.key
