sockets_beside_rdma:
  kind: failure
  cause: >-
    NCCL uses TCP sockets although an InfiniBand port is active. Beside a RoCE port, this is only a warning.
  remedy: >-
    Install libibverbs and its providers, and give a container `/dev/infiniband`. If sockets are intended, set
    `NCCL_IB_DISABLE=1`.
unknown_transport:
  kind: unverified
  cause: >-
    The harness could not read from NCCL's log how it connects the ranks.
  remedy: >-
    Unset `NCCL_DEBUG_FILE` and `NCCL_DEBUG_SUBSYS`.
wrong_value:
  kind: failure
  cause: >-
    A rank received other data than was sent to it.
  remedy: >-
    Inspect that link as for `slow_link`. If all the bad links lead to one rank, start there.
slow_link:
  kind: failure
  cause: >-
    In two runs, the link between two ranks was much slower than similar links.
  remedy: >-
    Within a node, run `nvidia-smi nvlink --status` and `nvidia-smi topo -m`. Between nodes, check the cards, cables
    and switch ports with `ibstat` or `ethtool`.
slow_rank:
  kind: failure
  cause: >-
    All of one rank's links within its node, or all of those to other nodes, are slow.
  remedy: >-
    Inspect that rank's device and its connection.
slow_node:
  kind: failure
  cause: >-
    All of one node's links to other nodes, or all of those within it, are slow.
  remedy: >-
    Inspect that node's network connection, or the links between its GPUs.
below_floor:
  kind: failure
  cause: >-
    A link carries less than `min_gb_per_sec`.
  remedy: >-
    Inspect the slowest link, which the message names.
uneven_links:
  kind: warning
  cause: >-
    On NCCL, every rank has equally many links within its node that are up to 40 times slower than the rest.
  remedy: >-
    That is usual where only some GPUs share an NVLink or a PCIe switch. Confirm it with `nvidia-smi topo -m`.
