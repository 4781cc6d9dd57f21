#!/bin/bash
# sbatch harness.sbatch cluster.yaml
#
# On GPUs, add --gpus-per-node with the number of ranks on a node. The job's exit code is the harness's.
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=15

# One task a node, with all its cores: the harness starts the ranks itself.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" harness run "$@" --out "results/slurm-$SLURM_JOB_ID"
