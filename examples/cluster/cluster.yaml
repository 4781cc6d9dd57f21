# The same command on every node; harness.sbatch has Slurm's.
#
# torchrun --nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint HOST:29400 -m harness cluster.yaml
world_size: 4  # over all nodes. With no `nodes` key, the ranks spread over those that were started
backend: auto  # nccl when every rank has a GPU, and gloo otherwise
checks: [all_reduce, replicas, parity, throughput]
