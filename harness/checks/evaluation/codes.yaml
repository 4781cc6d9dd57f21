never_reduced:
  kind: failure
  cause: >-
    The number covers only rank 0's samples.
  remedy: >-
    Sum the totals and the counts over all ranks with `all_reduce`, and divide once.
wrong_denominator:
  kind: failure
  cause: >-
    A total and its count cover different ranks, so the number is off by a factor.
  remedy: >-
    Sum both over all ranks, and divide once.
uneven_means:
  kind: failure
  cause: >-
    The number is a mean of means that cover different numbers of samples.
  remedy: >-
    Sum the totals and the counts over all ranks, and divide once.
samples_left_out:
  kind: failure
  cause: >-
    The ranks together evaluated less than three quarters of the samples.
  remedy: >-
    Evaluate on every rank, or give one rank the whole set.
counts_padding:
  kind: warning
  cause: >-
    Some samples count twice, because a DistributedSampler pads the set to divide it evenly.
  remedy: >-
    Give each rank `range(rank, len(dataset), world_size)`, or drop the repeats after you gather.
samples_dropped:
  kind: warning
  cause: >-
    The ranks evaluated somewhat fewer samples than one process does.
  remedy: >-
    Do not use `drop_last` in an evaluation.
mean_of_batches:
  kind: warning
  cause: >-
    The number is a plain mean over batches of different sizes.
  remedy: >-
    Sum the totals and the counts over all ranks, and divide once.
no_evaluation:
  kind: skipped or unverified
  cause: >-
    The script did not evaluate in the steps that ran. If it ran to its end, the check is always skipped.
  remedy: >-
    Raise `--steps`, or give the script arguments that make it evaluate sooner.
no_numbers:
  kind: skipped or unverified
  cause: >-
    Rank 0 printed no number that depends on the evaluation's outputs.
  remedy: >-
    Print or log the metric on rank 0.
no_reference:
  kind: unverified
  cause: >-
    Run as one process, the script reached no evaluation, or reported it in other lines.
  remedy: >-
    Make it run with `WORLD_SIZE=1`, and print its metrics in the same way there.
other_samples:
  kind: unverified
  cause: >-
    One process prints another number, but it may have had other samples, batches or buffers.
  remedy: >-
    Evaluate a fixed set from a DataLoader, without augmentation.
too_large:
  kind: unverified
  cause: >-
    The evaluation has more than 20,000 samples, or the weights do not fit in the scratch space.
  remedy: >-
    Evaluate fewer samples, or point `TMPDIR` at a larger disk.
overcounted:
  kind: failure
  cause: >-
    A reported count of samples or tokens grows several times as fast as in one process, for the same samples.
  remedy: >-
    Do not multiply a total that covers all ranks by the world size, and do not reduce it again.
counts_own_share:
  kind: warning
  cause: >-
    A reported count of samples or tokens covers only rank 0's share.
  remedy: >-
    For the whole job's count, sum it over the ranks. If it is meant as one rank's, put `local` or `rank` into its
    label.
