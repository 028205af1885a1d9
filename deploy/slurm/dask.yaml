# The blend in blend.yaml, on Slurm jobs that the run itself submits and cancels. Copy this file beside that one, and
# on a node that may call sbatch: tokenblend run dask.yaml
extends: blend.yaml
cluster:
  type: dask_jobqueue.SLURMCluster
  scale: 256 # worker processes: 8 jobs of 32
  options:
    queue: cpu
    cores: 32
    processes: 32 # one thread each: parsing holds Python's global lock
    memory: 64GB
    walltime: "04:00:00"
