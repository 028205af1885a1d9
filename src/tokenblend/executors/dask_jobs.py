"""Tells whether the batch jobs of a dask_jobqueue cluster can still bring workers. It runs beside the scheduler."""

import asyncio
import subprocess
from typing import Any

from distributed import SchedulerPlugin

_SQUEUE_SECONDS = 30


class BatchJobs(SchedulerPlugin):  # type: ignore[misc]
    """Dask itself does not notice a job's end, and would wait for its workers for ever."""

    name = "tokenblend-batch-jobs"

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._arrived: set[str] = set()
        cluster.scheduler.add_plugin(self)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        name = str(scheduler.workers[worker].name)
        self._arrived |= {name, name.rpartition("-")[0]}  # a job with several workers numbers them

    def why_none_will_come(self) -> str | None:
        """For a cluster without workers. None means that a job is still queued or starting."""
        jobs = dict(self._cluster.workers)
        if not jobs and not self._arrived:
            return "The cluster has submitted no batch job. Set `cluster.scale` to the number of workers."
        for job in (job for job in jobs.values() if job.job_id is None):
            try:
                self._cluster.sync(asyncio.wait_for, job, None)  # the first try's error went to Dask's log
            except Exception as error:
                return f"The batch system refuses the workers' job. Check `cluster.options`.\n{str(error).strip()}"
        is_slurm = any(job.submit_command == "sbatch" for job in jobs.values())
        waiting = _in_slurm([job.job_id for job in jobs.values()]) if is_slurm else None
        if jobs.keys() - self._arrived if waiting is None else waiting:
            return None
        if not self._arrived:
            ids = ", ".join(job.job_id for job in list(jobs.values())[:3])
            return f"The workers' batch jobs ended before any worker connected. Read their logs (job {ids})."
        return (
            "All Dask workers have ended and no batch job is queued, most likely because their walltime ran out. "
            "Finished chunks are kept: run again to go on, or raise `walltime` in `cluster.options`."
        )


def _in_slurm(job_ids: list[str]) -> bool | None:
    """Tell whether Slurm has one of the jobs queued or running. None means that it did not answer."""
    command = ["squeue", "--noheader", "--format=%i", f"--jobs={','.join(job_ids)}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if done.returncode:  # Slurm forgets a job some minutes after its end
        return False if "Invalid job id" in done.stderr else None
    return bool(done.stdout.strip())
