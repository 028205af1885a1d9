"""Compares a source's files with those of the current version, so that a part of the data never replaces the whole."""

import contextlib
import json
import posixpath
from collections import Counter
from dataclasses import dataclass

from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.listing.globs import covering, expand_braces
from tokenblend.sources.listing.hub import Tree
from tokenblend.sources.listing.recorded import kept_by_a_move
from tokenblend.sources.listing.source import find_at, settle_faults
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Benchmark
from tokenblend.store.inputs import Inputs, RecordedFile, SourceInputs, read_inputs
from tokenblend.store.layout import SWEEP, SWEEP_INDEX
from tokenblend.store.manifest import Manifest, open_stages, read_current
from tokenblend.wording import counted, legible, some_of

_NOTABLE_SHRINKING = 0.99


@dataclass(frozen=True)
class CurrentInputs:
    version: str
    inputs: Inputs
    locations: dict[str, list[str]]
    """By source: its paths, or its dataset with the config, split and files."""

    def check(self, resolved: ResolvedSource) -> None:
        """Raise if files are gone from a place that is still the source's. Files that have shrunk get a warning."""
        entry, listing, listed = resolved.source.entry, resolved.listing, resolved.recorded.inputs
        recorded = self._recorded(resolved)
        if recorded is None or (recorded.train, recorded.valid) == (listed.train, listed.valid):
            return
        files = [*listing.files, *(resolved.valid_listing.files if resolved.valid_listing else [])]
        now = {_place(file.url): file for file in files}
        before = {_place(file.url): file for file in self.inputs.all_files(recorded)}
        renamed = Counter(kept_by_a_move(file) for place, file in now.items() if place not in before)
        unlisted = []
        for place, file in before.items():
            if place not in now and renamed[kept_by_a_move(file)]:
                renamed[kept_by_a_move(file)] -= 1
            elif place not in now:
                unlisted.append(file)
        sizes = {place: (file.size_bytes, now[place].size_bytes) for place, file in before.items() if place in now}
        emptied = [now[place].name for place, (old, new) in sizes.items() if old and not new]
        shrunk = [now[place].name for place, (old, new) in sizes.items() if 0 < new < _NOTABLE_SHRINKING * old]
        gone = [*_gone_from_paths(unlisted, recorded, resolved), *_gone_from_hub(unlisted, resolved)]
        since = f"since version {self.version}"
        faults = [
            f"{counted(len(names), 'file')} {'has' if len(names) == 1 else 'have'} {fate} {since}: {some_of(names)}."
            for fate, names in (("gone", gone), ("become empty", emptied))
            if names
        ]
        listing.warnings += settle_faults(faults, entry)
        if shrunk:
            listing.warnings.append(f"Smaller {since}: {some_of(shrunk)}. Check that nothing was cut off.")

    def check_benchmarks(self, benchmarks: list[ResolvedSource]) -> None:
        for benchmark in benchmarks:
            try:
                self.check(benchmark)
            except DataError as error:
                raise DataError(f"`decontaminate`, {benchmark.source.name}: {error}") from None

    def _recorded(self, resolved: ResolvedSource) -> SourceInputs | None:
        """Find the source in the version: by where it reads, if it has been renamed."""
        name, entry, header = resolved.source.name, resolved.source.entry, self.inputs.header
        if isinstance(entry, Benchmark):
            return header.benchmarks.get(name) if entry.path else None
        location = entry.path or filter(None, [entry.hf_dataset, entry.config, entry.split, *(entry.files or [])])
        shown = [redact(part) for part in location]
        alike = [other for other, its_location in self.locations.items() if its_location == shown]
        if name in alike or (entry.path and not alike):
            return header.sources.get(name)
        return header.sources.get(alike[0]) if alike else None


def current_inputs(spec: Spec) -> CurrentInputs | None:
    """Read what the current version was made from. A damaged one is no obstacle, since the run repairs it."""
    output = Folder(spec.blend.output_dir)
    with contextlib.suppress(DataError):
        current = (_current_of_sweep(output) if spec.sweep else None) or read_current(output)
        if current:
            stages = list(open_stages(*current).values())
            inputs = read_inputs(*stages[-1])  # the last stage records the inputs of all
            locations = {source.name: source.input.location for _, stage in stages for source in stage.sources}
            return CurrentInputs(current[1].version, inputs, locations)
    return None


def _current_of_sweep(output: Folder) -> tuple[Folder, Manifest] | None:
    """Give a variant of the last sweep. All were made from the same files, and a baseline leaves out no source."""
    try:
        variants = json.loads((output / SWEEP).read_if_there(SWEEP_INDEX) or "")["variants"]
        name = max(variants, key=lambda variant: variant.get("is_baseline", False))["name"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return read_current(output / f"{SWEEP}/{name}")


def _place(url: str) -> str:
    """Name a file in a way that a new commit on the Hub leaves as it is."""
    return url.partition("@")[2].partition("/")[2] if url.startswith("hub://") else redact(url)


def _gone_from_paths(unlisted: list[RecordedFile], recorded: SourceInputs, resolved: ResolvedSource) -> list[str]:
    """Look for the files again: one that is there, and that the options now leave out, is not gone."""
    gone: dict[str, str] = {}
    same_places = (place for place in resolved.places if redact(place) in recorded.places)
    for path in (path for place in same_places for path in expand_braces(place)):
        covers = covering(redact(path))
        if expected := [file for file in unlisted if covers(file.url)]:
            there = {redact(file.url) for file in find_at(path, resolved.source.entry)}
            gone |= {file.url: legible(file.name) for file in expected if file.url not in there}
    return list(gone.values())


def _gone_from_hub(unlisted: list[RecordedFile], resolved: ResolvedSource) -> list[str]:
    entry, commit = resolved.source.entry, resolved.listing.commit
    if not commit or commit == entry.revision:
        return []
    paths = [_place(file.url) for file in unlisted if file.url.startswith("hub://") and f"@{commit}/" not in file.url]
    there = Tree(entry.hf_dataset or "", commit).files_in(map(posixpath.dirname, paths))
    return [path for path in paths if path not in there]
