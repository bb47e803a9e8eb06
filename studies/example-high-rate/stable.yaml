# The winning settings. This is a spec: `amptune diagnose` passes it.
# lr: 0.5 -> 0.007812 (the base diverges in fp32 too)
name: shapes-high-rate
workload:
  kind: torch
  factory: amptune.examples.shapes:build
base:
  precision: bf16
  lr: 0.0078125
  batch_size: 4
  gpus: 1
  loss_weights: {}
  overrides: {}
  fp32: []
budget:
  trials: 12
  steps: 20
  scan_seconds: 5.0
