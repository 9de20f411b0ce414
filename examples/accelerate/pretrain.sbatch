#!/bin/bash
# Submit with the arguments of `rce-hf pretrain`. If the job reaches its time limit, the same command resumes it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# SIGTERM saves a checkpoint and stops the run.
#SBATCH --signal=TERM@300
set -euo pipefail

MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-29500}"

# The single quotes defer the expansion of SLURM_NODEID to each machine.
srun bash -c 'exec accelerate launch --multi_gpu --mixed_precision bf16 \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
    -m rce_hf pretrain "$@"' pretrain "$@"
