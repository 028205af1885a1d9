#!/bin/bash
# Tokenize on every node, then merge and publish on the first:
#
#   sbatch --nodes 32 deploy/slurm/ranks.sbatch blend.yaml
#
# `tokenblend` must be on the PATH, and the input and the store on storage that all nodes share.
#SBATCH --job-name=tokenblend
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
set -euo pipefail

# Each rank starts a process per CPU that it may use. A lost rank is no reason to stop: `run` does its share.
srun --cpu-bind=none --kill-on-bad-exit=0 --wait=0 tokenblend tokenize "$@" || echo "Some ranks failed." >&2

# The embedded Prefect server's SQLite file needs a local disk.
PREFECT_HOME=$(mktemp -d)
export PREFECT_HOME
trap 'rm -rf "$PREFECT_HOME"' EXIT
tokenblend run "$@"
