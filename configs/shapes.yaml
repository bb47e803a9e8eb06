# The built-in example: a small query-based instance segmenter that goes wrong in fp16.
# Run `amptune search base.yaml`. For your own model, point `factory` at a function that
# returns an amptune.Task, such as `task.py:build`.
name: shapes
workload:
  kind: torch
  factory: amptune.examples.shapes:build

base:                             # what you run today
  precision: fp16
  lr: 2e-3
  batch_size: 4                   # total over all GPUs

space:                            # what may change; an axis left out keeps its base value
  precision: [fp16, bf16, fp32]   # in order of preference
  lr: {low: 1e-4, high: 1.0}
  loss_weights: {loss_mask: {low: 0.25, high: 2}}
  batch_size: [4, 8]
  gpus: [1, 2]

budget: {trials: 8, steps: 30, scan_seconds: 5}
seed: 0
