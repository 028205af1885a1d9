"""The processes that run models. There is no GPU, so a made-up `torch` says how many there are."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import until
from tokenblend.errors import Stopped, TransientError
from tokenblend.models.workers import ModelWorkers
from tokenblend.spec.models import ModelOptions


@pytest.fixture
def with_torch(tmp_path, monkeypatch):
    """Gives the workers a `torch` of these lines."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "torch.py").write_text


def variable_in(workers, name, jobs):
    job = f"__import__('time').sleep(0.3) or __import__('os').environ[{name!r}]"
    return sorted(value for _, value in workers.run(eval, [job] * jobs))


def test_each_gpu_has_one_worker_also_after_a_death(with_torch, monkeypatch):
    with_torch("class cuda: device_count = lambda: 3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    with contextlib.closing(ModelWorkers(6)) as pools:
        workers = pools.of(ModelOptions())
        assert pools.of(ModelOptions(dtype="float16")) is workers
        assert variable_in(workers, "CUDA_VISIBLE_DEVICES", 3) == ["4", "5", "7"]
        with pytest.raises(TransientError):
            list(workers.run(os._exit, [1]))
        assert variable_in(workers, "CUDA_VISIBLE_DEVICES", 3) == ["4", "5", "7"]
        spread = pools.of(ModelOptions(device="spread"))
        assert (spread.count, variable_in(spread, "CUDA_VISIBLE_DEVICES", 1)) == (1, ["4,5,7"])
        assert variable_in(spread, "OMP_NUM_THREADS", 1) == ["6"]


def test_stopping_does_not_wait_for_torch_to_be_imported(with_torch, tmp_path):
    with_torch(f"open({str(tmp_path / 'began')!r}, 'w'); import time; time.sleep(600)")
    pools = ModelWorkers(1)
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(lambda: pools.of(ModelOptions()).count)
        until((tmp_path / "began").exists, pause=0.02)
        pools.close()
        assert counting.exception(30)
    with pytest.raises(Stopped):
        pools.of(ModelOptions())
