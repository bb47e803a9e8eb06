# The built-in example at a rate that is far too high, with bf16 preferred.
name: shapes-high-rate
workload:
  kind: torch
  factory: amptune.examples.shapes:build
base: {precision: bf16, lr: 0.5, batch_size: 4}
space:
  precision: [bf16, fp16]
  lr: {low: 1e-4, high: 1.0}
budget: {trials: 12, steps: 20, scan_seconds: 5}
