#!/bin/bash
# A job that trains on several hosts and requeues itself until the run is done.
# This script has not been run on a SLURM cluster.
#
#   sbatch examples/slurm.sbatch train.yaml runs/big
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

config=${1:?give a config file}
# A requeued job may land on other hosts, so this must be on storage that any of them can reach.
run_dir=${2:?give a run folder}

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))
# The secret with which the hosts join. srun hands the environment to each of them.
export MPT_JOIN_TOKEN=${MPT_JOIN_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(16))')}

# One launcher on each host starts a worker for each of its GPUs. max_time leaves ten minutes to save.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec mpt train "$@" --node-rank "$SLURM_NODEID"' mpt \
    "$config" train.max_time=3h50min --run-dir "$run_dir" --auto-resume \
    --nnodes "$SLURM_JOB_NUM_NODES" --rdzv-endpoint "$first_host:$port"
status=$?

if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
