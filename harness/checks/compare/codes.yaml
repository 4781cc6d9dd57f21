missing_tensor:
  kind: failure
  cause: >-
    The workload lacks a tensor that the other side has.
  remedy: >-
    Give both the same tensor names. The prefixes that DDP, FSDP, Fabric and `torch.compile` add do not count.
extra_tensor:
  kind: failure
  cause: >-
    The workload has a tensor that the other side lacks.
  remedy: >-
    Give both the same tensor names.
initial_weights:
  kind: failure
  cause: >-
    The two start from different weights.
  remedy: >-
    Give both the same seed, and let them draw the same random numbers before the model is built.
samples:
  kind: failure
  cause: >-
    Their weights differ, and they train on different samples.
  remedy: >-
    Compare the samplers, their seeds and the calls of `set_epoch`.
learning_rate:
  kind: failure
  cause: >-
    Their weights differ, and so do their learning rates.
  remedy: >-
    Compare the optimizers and the schedulers.
weights:
  kind: failure
  cause: >-
    Their weights or buffers differ, and neither the data nor the learning rate explains it.
  remedy: >-
    Compare the loss, the precision, the optimizer, and anything that changes weights or buffers outside an update.
step_count:
  kind: failure
  cause: >-
    They take different numbers of steps.
  remedy: >-
    Give both the same number, or stop them earlier with `workload.steps`.
slower:
  kind: failure
  cause: >-
    The workload's median step is slower than the other's by more than is allowed. Against a base, it is a warning.
  remedy: >-
    Find the slowdown. If it is acceptable, raise `rtol` or `atol`.
more_memory:
  kind: failure
  cause: >-
    The workload's peak memory is higher than the other's by more than is allowed. On the CPU, imported libraries
    count too. Against a base, it is a warning.
  remedy: >-
    Find the extra memory. If it is acceptable, raise `memory_rtol`.
forward:
  kind: failure
  cause: >-
    From the same weights and inputs, the model computes other values than the base's.
  remedy: >-
    Read the line that is named. If it is intended, accept it, or compare with a later base.
loss:
  kind: failure
  cause: >-
    From the same outputs, the loss differs from the base's.
  remedy: >-
    Compare the loss's terms, their weights and what it is divided by.
backward:
  kind: failure
  cause: >-
    The forward pass agrees with the base's, and the gradients do not.
  remedy: >-
    Look for `detach`, `no_grad`, gradient hooks, clipping and the reduction between ranks.
optimizer:
  kind: failure
  cause: >-
    The optimizer has other settings than the base's, or makes another update from the same gradients.
  remedy: >-
    Compare its class, its arguments and its parameter groups.
random_numbers:
  kind: failure
  cause: >-
    The model draws other random numbers than the base's, as for dropout.
  remedy: >-
    Compare the seeds, and what else draws from torch's generator. If it is intended, accept it, or compare with a
    later base.
precision:
  kind: failure
  cause: >-
    The two use different dtypes, mixed precision or TF32.
  remedy: >-
    If it is intended, accept it, or compare with a later base.
other_buffers:
  kind: warning
  cause: >-
    Only one of the two has a buffer.
  remedy: >-
    Check that old checkpoints still load.
other_values:
  kind: warning
  cause: >-
    The outputs or the loss differ from the base's, although the gradients agree.
  remedy: >-
    Check what else reads them, such as logging and evaluation.
near_rounding:
  kind: warning
  cause: >-
    The gradients are within their limits, but in most steps beyond what a single rounding unit explains.
  remedy: >-
    Read the line that is named. A larger model, or trained weights, may show whether it is a change or only a less
    exact kernel.
not_repeatable:
  kind: unverified
  cause: >-
    The two differ, but so do two runs of one of them.
  remedy: >-
    Seed both. On CUDA, set `determinism: strict`.
other_sharding:
  kind: unverified
  cause: >-
    The two shard a tensor in ways that cannot be compared.
  remedy: >-
    Set `match: rounding`, which compares shards with whole tensors. To compare only speed and memory, set `aspects:
    [time, memory]`.
too_few_steps:
  kind: unverified
  cause: >-
    A run ended within the warm-up steps, which are not timed.
  remedy: >-
    Let it train for longer, or remove `time` from `aspects`.
too_noisy:
  kind: unverified
  cause: >-
    Repeated runs vary so much that any regression could hide.
  remedy: >-
    Raise `workload.steps`, or use a machine that is idle.
not_measured:
  kind: unverified
  cause: >-
    A rank left through `os._exit` before its peak memory was read.
  remedy: >-
    Let the script end normally, or remove `memory` from `aspects`.
base_failed:
  kind: unverified
  cause: >-
    The base crashed or hung.
  remedy: >-
    Read its log. If it takes other arguments or packages, use `--base-args` or `--base-python`.
unfit_base:
  kind: unverified
  cause: >-
    The base's revision, Python or image could not be prepared.
  remedy: >-
    The message names what is missing. A base needs Python 3.10 or later with torch, and the local launcher.
reads_work_tree:
  kind: unverified
  cause: >-
    The base reads a changed file from the work tree, by its absolute path.
  remedy: >-
    Name the file relative to the script or to the current folder, or pass its path as an argument.
not_compared:
  kind: unverified
  cause: >-
    No step's gradients and updates could be compared with the base's.
  remedy: >-
    Remove the difference in parameters or data that is reported with it.
too_coarse:
  kind: unverified
  cause: >-
    The gradients differ by so much that a change could hide in it, although rounding explains it.
  remedy: >-
    Compare the two with their weights in float32.
