not_in_optimizer:
  kind: failure
  look_at: [tensor, optimizer]
  cause: >-
    A parameter gets gradients, but no optimizer holds it.
  remedy: >-
    Build the optimizer after the model has its final parameters, and pass them all. Freeze any others with
    `requires_grad_(False)`.
cleared_unused:
  kind: failure
  cause: >-
    The gradients of some backward passes are cleared before any optimizer uses them.
  remedy: >-
    Call `zero_grad` once for each step, before the first micro-batch or after the step.
never_cleared:
  kind: failure
  look_at: [backward]
  cause: >-
    Each step applies the gradients of all earlier steps again.
  remedy: >-
    Call `optimizer.zero_grad()` after each step.
clipped_while_scaled:
  kind: failure
  cause: >-
    The gradients are clipped while they still carry GradScaler's scale.
  remedy: >-
    Call `scaler.unscale_(optimizer)` before you clip.
unequal_micro_batches:
  kind: failure
  cause: >-
    Each micro-batch divides its loss by its own number of tokens, so the tokens weigh unequally.
  remedy: >-
    Sum each micro-batch's loss, and divide by the number of tokens in the whole step.
left_in_eval_mode:
  kind: failure
  cause: >-
    The model trains in eval mode, as an evaluation left it.
  remedy: >-
    Call `model.train()` after you evaluate.
scheduler_on_own_metric:
  kind: failure
  look_at: [schedule]
  cause: >-
    ReduceLROnPlateau gets metrics that differ between ranks by over 1%, so their learning rates can drift apart.
  remedy: >-
    All-reduce the metric before you pass it to the scheduler.
updates_rounded_away:
  kind: warning
  look_at: [optimizer]
  cause: >-
    Some 16-bit weights never change, because their updates are too small.
  remedy: >-
    Keep the weights in float32 and use autocast, or use an optimizer with master weights.
weights_left_changed:
  kind: failure
  cause: >-
    The weights are changed for an evaluation or a save, and training goes on from the changed ones.
  remedy: >-
    Copy the trained weights before you swap in a moving average or cast the model, and put them back afterwards.
stale_weights:
  kind: failure
  cause: >-
    A forward pass under `fully_shard` uses weights that were gathered before the shards last changed.
  remedy: >-
    Call `reshard()` on the outermost module after a forward pass that no backward pass follows.
recomputed_differently:
  kind: failure
  cause: >-
    Under activation checkpointing, a module gives another output when the backward pass runs it again.
  remedy: >-
    Checkpoint with `preserve_rng_state=True`, and keep modules that change their own state outside of it.
evaluation_changes_buffers:
  kind: warning
  cause: >-
    An evaluation runs in training mode, so its samples go into BatchNorm's statistics.
  remedy: >-
    Call `model.eval()` before it and `model.train()` after it, unless it is meant to measure the statistics anew.
schedule_ends_early:
  kind: warning
  cause: >-
    The learning-rate schedule is used up before 60% of the run.
  remedy: >-
    Give the scheduler the number of times that it is stepped in the whole run. Accelerate steps a prepared scheduler
    once for each process.
