overwritten:
  kind: failure
  cause: >-
    Two ranks overwrite one file, with no collective to order them. Their writes can mix.
  remedy: >-
    Write the file on one rank, or put the rank into its name.
read_while_written:
  kind: failure
  cause: >-
    A rank reads a file that another writes, with no collective to order them.
  remedy: >-
    Call `dist.barrier()` between the write and the read.
no_files:
  kind: skipped or unverified
  cause: >-
    No rank wrote a file in the steps that ran. If the script ran to its end, the check is always skipped.
  remedy: >-
    Raise `--steps`, or give the script arguments that make it save sooner.
saved_while_training:
  kind: failure
  cause: >-
    A background thread saves the tensors that training is changing, so a checkpoint mixes several steps.
  remedy: >-
    Copy the tensors before you hand them to the thread, or wait for it before the next optimizer step.
