#!/usr/bin/env bash
# sbatch run.sbatch CELLS OUTPUT_DIRECTORY
# For a GPU, add --gpus=1 to sbatch, --nv to apptainer and --device cuda to conclave, and use the CUDA image.
#SBATCH --job-name=conclave
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The thread count defaults to the allocated CPUs, and a requeued job resumes from its checkpoints.
apptainer exec conclave.sif \
    conclave run "$1" --out "$2" --log-format json
