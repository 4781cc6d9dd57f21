weights:
  kind: failure
  cause: >-
    The restart lost the weights.
  remedy: >-
    Check that the script finds its checkpoint, and loads the model's `state_dict` on every rank. Where weights
    differ by rank, each rank must save and load its own.
optimizer_state:
  kind: failure
  cause: >-
    The restart lost the optimizer's state.
  remedy: >-
    Save `optimizer.state_dict()`, and load it on every rank.
learning_rate:
  kind: failure
  cause: >-
    The restart lost the learning rate.
  remedy: >-
    Save the scheduler's `state_dict()`, and load it after the optimizer's.
random_state:
  kind: failure
  cause: >-
    The restart lost the state of the random number generators.
  remedy: >-
    Save each rank's own generator states, and restore them last.
data_position:
  kind: failure
  cause: >-
    The restart lost the position in the data.
  remedy: >-
    Save the epoch and the batch within it, and skip to there.
grad_scaler:
  kind: failure
  cause: >-
    The restart lost GradScaler's scale.
  remedy: >-
    Save `scaler.state_dict()`, and load it on every rank.
other_model:
  kind: failure
  cause: >-
    The restart lost an averaged copy of the model, such as a moving average of the weights.
  remedy: >-
    Save that copy's `state_dict()` too, and load it.
other_state:
  kind: failure
  cause: >-
    The restarted run differs, although it lost nothing that the check can name.
  remedy: >-
    Look for state that the script keeps itself, such as a counter, and save it.
step_count:
  kind: failure
  cause: >-
    The restarted script took more or fewer steps than remained.
  remedy: >-
    Save the number of completed steps in the checkpoint.
does_not_stop:
  kind: unverified
  cause: >-
    The script did not stop after the number of steps that it was given.
  remedy: >-
    In `args`, pass `{steps}` to the script's argument for the total number of optimizer steps.
schedule_follows_steps:
  kind: unverified
  cause: >-
    The learning rate depends on `{steps}`, so the run that stops half way differs before it stops.
  remedy: >-
    Pass `{steps}` to an argument that only stops the run, or let the script save at `{save_step}`.
not_repeatable:
  kind: unverified
  cause: >-
    The run that stops half way differs from the uninterrupted run before it stops.
  remedy: >-
    Make `repeatable` pass first.
restart_failed:
  kind: failure
  cause: >-
    The restarted script crashes or hangs after it has read its own checkpoint.
  remedy: >-
    Read the error in the message, and make the loading match the saving.
other_world_size:
  kind: failure
  cause: >-
    A restart on fewer ranks loses state that a restart on the same number keeps.
  remedy: >-
    Save what does not depend on the number of ranks: whole tensors, and a count of samples in place of one of
    batches.
torn_checkpoint:
  kind: failure
  cause: >-
    After a kill during a save, the script does not come up from a whole checkpoint, old or new.
  remedy: >-
    Write to another name, rename it with `os.replace` once it is whole, and only then remove the old checkpoint.
not_restored:
  kind: warning
  cause: >-
    A restart does not bring back some state that the script never saved, or does not restore exactly.
  remedy: >-
    Save and load what the message lists, if a restarted run must go on just as the first would have.
fixed_to_world_size:
  kind: warning
  cause: >-
    The script does not resume on fewer ranks.
  remedy: >-
    To change the number of ranks later, save whole tensors, or use `torch.distributed.checkpoint`.
not_resumed:
  kind: unverified
  cause: >-
    With the arguments that were tried, the script did not read its checkpoint and train on.
  remedy: >-
    Say how it resumes, as in `--resume-args='--resume {checkpoint}'`.
not_comparable:
  kind: unverified
  cause: >-
    On fewer ranks the script trains tensors of other names or sizes, whose sum of squares differs too.
  remedy: >-
    Build the same model at every world size, or leave out `--thorough`.
unknown_state:
  kind: unverified
  cause: >-
    After a kill during a save, a rank came up with weights that the harness had never seen it hold.
  remedy: >-
    Save right after the optimizer's step, before the script changes the weights again.
no_save:
  kind: skipped
  cause: >-
    The script saved no checkpoint that training went on from.
  remedy: >-
    If it can, give it the arguments that make it save.
no_way_to_resume:
  kind: skipped
  cause: >-
    The script saves, but the harness found no way to make it resume.
  remedy: >-
    If it has one, say so, as in `--resume-args='--resume {checkpoint}'`.
