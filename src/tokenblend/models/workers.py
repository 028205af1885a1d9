"""The processes on this machine that run models. They are apart from the others, which have one thread each."""

import functools
import os
import threading

from tokenblend.errors import Stopped
from tokenblend.executors.backend import Backend
from tokenblend.executors.workers import Workers
from tokenblend.models.forward import LESS_MEMORY, require_torch
from tokenblend.spec.models import ModelOptions

_PROCESSES_FOR_SERVERS = 2
"""One keeps the server busy while the other stores what it got."""


class ModelWorkers:
    """Models of the same `device` share their workers, and so do those on servers."""

    def __init__(self, cores: int | None) -> None:
        self._cores = cores
        self._by_device: dict[str | None, Workers] = {}
        self._asked: list[Backend] = []
        """Those that were asked for the GPUs. torch takes long to import, and Ctrl-C must not wait for that."""
        self._lock = threading.Lock()
        self._closed = False

    def of(self, options: ModelOptions) -> Workers:
        device = None if options.url else options.device
        with self._lock:
            if self._closed:
                raise Stopped
            return self._by_device.setdefault(device, Workers(functools.partial(self._start, device), LESS_MEMORY))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for backend in self._asked:
            backend.close()
        for workers in self._by_device.values():
            workers.close()

    def _start(self, device: str | None) -> Backend:
        """Start a worker for each GPU, or else one that has all the cores."""
        import loky

        from tokenblend.executors.local import LocalProcesses

        if device is None:
            return LocalProcesses(_PROCESSES_FOR_SERVERS)
        require_torch()
        threads = self._cores or os.environ.get("OMP_NUM_THREADS") or loky.cpu_count(only_physical_cores=True)
        single = LocalProcesses(1, [{"OMP_NUM_THREADS": str(threads)}])
        if device not in ("auto", "cuda"):
            return single
        self._asked.append(single)
        gpus = single.submit(_count_gpus).result()
        if gpus <= 1:
            return single
        single.close()
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
        return LocalProcesses(gpus, [{"CUDA_VISIBLE_DEVICES": name} for name in names])


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()
