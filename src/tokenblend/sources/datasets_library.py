"""Calls `datasets` so that it loads what was asked for, and reports to nobody."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from tokenblend.sources.hub_client import ONE_THREAD, session


def quiet_datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    return datasets


@contextlib.contextmanager
def loading_arguments(dataset: str, commit: str | None) -> Iterator[dict[str, Any]]:
    """Yield arguments with which `datasets` can load nothing but this commit.

    Left alone, it prefers a local folder named like the repository, and when a request fails it silently takes
    whichever version its cache holds.
    """
    if commit:
        session()  # gives its requests a timeout
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as empty:
        yield {
            "path": f"hf://datasets/{dataset}" if commit else dataset,
            "revision": commit,
            "cache_dir": empty,
            "storage_options": {"hf": dict(ONE_THREAD)},
        }
