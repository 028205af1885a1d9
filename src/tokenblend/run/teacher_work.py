"""What the annotate steps of a run share, over all sources, stages and tries."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tokenblend.fs.folder import Folder
from tokenblend.store.cache_index import CacheIndex

StageAndSource = tuple[str | None, str]


@dataclass
class TeacherWork:
    turn: threading.Lock = field(default_factory=threading.Lock)
    """Sources have the teacher one after another, so that each finds what those before it have computed."""
    tokens_per_second: float = 0
    """Of one worker, in its latest job."""
    computed_tokens: Counter[StageAndSource] = field(default_factory=Counter)
    used_tokens: dict[StageAndSource, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By the entry that lists them."""
    _indexes: dict[Folder, CacheIndex] = field(default_factory=dict)

    def index(self, cache: Folder) -> CacheIndex:
        return self._indexes.setdefault(cache, CacheIndex(cache))

    def forget(self, cache: Folder) -> None:
        """Call it when a file of the cache has been deleted."""
        self._indexes.pop(cache, None)

    def reused_tokens(self, source: StageAndSource) -> int:
        return max(0, sum(self.used_tokens[source].values()) - self.computed_tokens[source])
