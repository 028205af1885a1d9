"""What a way of running jobs must offer."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")
Preload = Callable[[], object]
"""Fills a cache that a job will need. A backend may call it once for several workers, or not at all."""

# Parallelism comes from the processes, and threads of their own would only contend.
WORKER_ENVIRONMENT = {
    "FASTOKENS_BPE_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # glibc would hand each chunk's buffers back to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # An engine's tables are large and read at random. On huge pages, tokenizing takes about a tenth less time.
    "GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])),
}


class Backend(Protocol):
    @property
    def count(self) -> int: ...

    def submit(
        self, function: Callable[..., Result], *arguments: Any, preload: Preload | None = None
    ) -> Future[Result]: ...

    def is_loss(self, error: BaseException) -> bool:
        """Tell whether the job died with its worker, and so may be submitted again."""

    def close(self) -> None:
        """End the jobs in progress, and the workers."""
