#!/usr/bin/env bash
# The built-in cases on two nodes. Activate an environment that has the harness, then: sbatch ci/slurm.sbatch
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=00:30:00
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The node that torchrun makes node 0 prints the report and writes the result file.
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m harness -m "bandwidth or not exhaustive" --harness-backend=nccl --harness-strict \
  --harness-json="result-$SLURM_JOB_ID.json"
