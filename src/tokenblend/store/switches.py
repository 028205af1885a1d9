"""Notes each switch of `current` before it happens, and keeps the note until the version has been announced.

A run can fail or die between the two. Its retry, or the next run, finds the note and finishes the job.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import msgspec

from tokenblend.errors import explain, redact
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import live_leases, turn
from tokenblend.fs.overlap import at_once, each
from tokenblend.store.layout import LOCKS, UNANNOUNCED, Store, version_name
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import read_record, write_record

_log = logging.getLogger(__name__)


class Switch(msgspec.Struct, frozen=True):
    version: str
    replaced: str | None
    run: str
    """The store lease of the run that is to announce it."""


class _Notes(msgspec.Struct):
    switches: list[Switch]


@dataclass
class Switches:
    """The switches that one run answers for, by output folder."""

    store: Store
    run: str = ""
    made: dict[Folder, Manifest] = field(default_factory=dict)
    """The version that is current now, even if a write has failed since."""
    finished: dict[Folder, list[Switch]] = field(default_factory=dict)
    """Oldest first. All that is left is to announce them."""

    def begin(self, output: Folder, current: str | None, version: str) -> list[Switch]:
        """Note the switch to `version`, if it is one, and take over those of runs that have ended. Needs the turn."""
        noted = _read(output)
        never_happened = bool(noted) and noted[-1].replaced == current
        switches = noted[:-1] if never_happened else list(noted)
        at_work = live_leases(self.store.leases, "run") if switches else []
        switches = [
            switch if switch.run in at_work else Switch(switch.version, switch.replaced, self.run)
            for switch in switches
        ]
        if version != current:
            switches.append(Switch(version, current, self.run))
        if switches != noted:
            _write(output, switches)
        return [switch for switch in switches if switch.run == self.run]

    def superseded(self, output: Folder) -> list[str]:
        """List the folders of the versions that were replaced before any run had announced them."""
        return [output.path(version_name(switch.version)) for switch in self.finished.get(output, [])[:-1]]

    def close(self) -> None:
        """Drop the notes of the finished switches, once they are announced."""
        each(self._drop_notes, list(self.finished), at_once(*(output.url for output in self.finished)))

    def _drop_notes(self, output: Folder) -> None:
        try:
            with turn_to_publish(output, raise_if_stopped=lambda: None):
                _write(output, [switch for switch in _read(output) if switch.run != self.run])
        except Exception as error:  # the version is published all the same
            _log.warning("The next run will announce the version in %s again: %s", redact(output.url), explain(error))


def has_unannounced(output: Folder) -> bool:
    return output.size_bytes(UNANNOUNCED) is not None


def _read(output: Folder) -> list[Switch]:
    notes = read_record(output, UNANNOUNCED, _Notes)
    return notes.switches if notes else []


def _write(output: Folder, switches: list[Switch]) -> None:
    if switches:
        write_record(output, UNANNOUNCED, _Notes(switches))
    else:
        output.delete(UNANNOUNCED)


def turn_to_publish(output: Folder, raise_if_stopped: Callable[[], None]) -> AbstractContextManager[None]:
    waiting = f"Waiting for another run to finish publishing to {redact(output.url)}."
    return turn(output / LOCKS, "publish", waiting, raise_if_stopped)
