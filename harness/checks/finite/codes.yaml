gradient_not_finite:
  kind: failure
  look_at: [reduction, loss]
  cause: >-
    A step applied a NaN or infinite gradient.
  remedy: >-
    Look at the rank and operator that the finding names. Look for a bad sample, a root, log or norm taken at 0, or
    a sum of gradients in 16 bits.
weight_not_finite:
  kind: failure
  look_at: [optimizer]
  cause: >-
    A step left NaN or infinity in a weight, although the gradients were finite.
  remedy: >-
    Look at the optimizer's learning rate, and for an epsilon that rounds to 0.
never_finite_again:
  kind: failure
  look_at: [loss]
  cause: >-
    From some step on, the loss or the gradient is never finite again. Either every later step is skipped, or the
    gradients hide it.
  remedy: >-
    Look at that step's samples and learning rate, and for code that replaces NaN in the gradients.
never_initialised:
  kind: failure
  cause: >-
    The first step computes with memory from `to_empty` that nothing has filled.
  remedy: >-
    Fill every parameter and buffer after `to_empty`. Loading a `state_dict` leaves out the buffers that are not
    persistent.
