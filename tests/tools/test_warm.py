"""`tokenize`: ranks that warm the store."""

import gzip
import os
import shutil
from unittest import mock

import pytest

from support import InThisProcess, digest, expected_ids, ids_of, jsonl, run_steps, texts
from tokenblend import BlendFileError
from tokenblend.run.chunk_counts import ChunkCounts
from tokenblend.run.context import make_context
from tokenblend.sources.readers import streams
from tokenblend.spec.loading import load_spec
from tokenblend.tools.warm import find_rank, warm


def _rank(blend, rank, world_size=3):
    context = make_context(load_spec(blend), backend=InThisProcess)
    with mock.patch.object(ChunkCounts, "note", autospec=True, side_effect=ChunkCounts.note) as note:
        assert warm(context, rank, world_size) == {}
    return {key for (_, key, is_new), _ in note.call_args_list if is_new}


def _spread(project, compressed):
    for number in range(12):
        data = jsonl(texts(400, f"file{number}"))
        project.write(f"data/{number}.jsonl{'.gz' * compressed}", gzip.compress(data) if compressed else data)
    return project.root / "data"


@pytest.mark.parametrize("cap", [None, 60_000], ids=["uncapped", "capped"])
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_ranks_one_after_another_share_the_work_and_leave_none(project, small_chunks, monkeypatch, compressed, cap):
    # The estimate goes by the file position, so a decompressor's reads must shrink with the chunks.
    read = streams._SmallReads.readinto
    monkeypatch.setattr(streams._SmallReads, "readinto", lambda self, buffer: read(self, memoryview(buffer)[:64]))
    data = _spread(project, compressed)
    keys = {"validation": {"documents": 20}} | ({"target_tokens": cap} if cap else {})
    alone = project.another("alone").run(data, **keys)
    blend = project.blend(data, **keys)
    shares = [_rank(blend, rank) for rank in range(3)]
    needed, made = alone.sources[0].chunks_tokenized, sum(map(len, shares))
    assert min(map(len, shares)) > made / 5
    assert needed <= made <= (1.1 * needed + 48 if cap else needed)
    result = run_steps(blend)
    assert (digest(result), result.sources[0].chunks_tokenized) == (digest(alone), 0)


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_run_tokenizes_just_the_share_of_a_rank_that_never_ran(project, small_chunks, compressed):
    blend = project.blend(_spread(project, compressed))
    for rank in (0, 2):
        _rank(blend, rank)
    twin = project.another("twin")
    shutil.copytree(project.store, twin.store)
    missing = _rank(twin.blend(project.root / "data"), 1)
    [source] = run_steps(blend).sources
    assert source.chunks_tokenized == len(missing) > 0
    assert sorted(ids_of(source)) == sorted(expected_ids(one for n in range(12) for one in texts(400, f"file{n}")))


@pytest.fixture
def launcher(monkeypatch):
    def set_variables(text):
        environment = {"PATH": os.environ["PATH"]} | dict(pair.split("=") for pair in text.split())
        monkeypatch.setattr("tokenblend.tools.warm.os", type("os", (), {"environ": environment}))

    return set_variables


ARRAY = "SLURM_ARRAY_TASK_MIN={} SLURM_ARRAY_TASK_MAX={} SLURM_ARRAY_TASK_STEP={} SLURM_ARRAY_TASK_COUNT={} "


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_PROCID=2 SLURM_NTASKS=4", (2, 4)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2", (5, 8)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("RANK=9 WORLD_SIZE=16 SLURM_PROCID=1 SLURM_NTASKS=2", (9, 16)),
        (ARRAY.format(1, 4, 1, 4) + "SLURM_ARRAY_TASK_ID=4", (3, 4)),
        (ARRAY.format(10, 30, 10, 3) + "SLURM_ARRAY_TASK_ID=20 SLURM_PROCID=1 SLURM_NTASKS=2", (3, 6)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher_unless_it_is_given(launcher, variables, expected):
    launcher(variables)
    assert (find_rank(None, None), find_rank(0, 1)) == (expected, (0, 1))


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ("", (None, None), "Give both"),
        ("RANK=0 WORLD_SIZE=2", (1, None), "Give both"),
        ("", (3, 3), "from 0 to 2"),
        ("RANK=one WORLD_SIZE=2", (None, None), "RANK is 'one'"),
        (ARRAY.format(0, 5, 1, 3) + "SLURM_ARRAY_TASK_ID=1", (None, None), "has gaps"),
    ],
)
def test_an_unclear_rank_is_refused(launcher, variables, given, message):
    launcher(variables)
    with pytest.raises(BlendFileError, match=message):
        find_rank(*given)
