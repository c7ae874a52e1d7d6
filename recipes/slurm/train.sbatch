#!/usr/bin/env bash
# Train on nodes without internet access. On a machine that has access and shares HF_HOME with the nodes, this downloads
# the models that the config and the flags name, and then submits itself:
#
#     bash recipes/slurm/train.sbatch --config gpu --data /shared/LA --output_dir /shared/runs/gpu
#
# A requeued job resumes from its last complete checkpoint. After training: allm push /shared/runs/gpu user/model
#SBATCH --job-name=allm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    # The nodes have GPUs and this machine may not, so both need an explicit config. A later --config overrides it.
    [[ " $* " == *" --detector"* ]] || set -- --config gpu "$@"
    python -m allm.recipes.download "$@"
    exec sbatch "$0" "$@"
fi

export HF_HUB_OFFLINE=1
main_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# SLURM_NODEID differs between nodes, so each node's shell must expand it.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${ACCELERATE_CONFIG:-recipes/accelerate/ddp.yaml}" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$main_node" --main_process_port "$((20000 + SLURM_JOB_ID % 20000))" \
    recipes/lora.py --resume_from_checkpoint auto "$@"
