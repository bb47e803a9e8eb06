# The winning settings. This is a spec: `amptune diagnose` passes it.
# fp32: function amptune.examples.shapes.set_loss
name: shapes
workload:
  kind: torch
  factory: amptune.examples.shapes:build
base:
  precision: fp16
  lr: 0.002
  batch_size: 4
  gpus: 1
  loss_weights: {}
  overrides: {}
  fp32:
  - function: amptune.examples.shapes.set_loss
budget:
  trials: 8
  steps: 30
  scan_seconds: 5.0
