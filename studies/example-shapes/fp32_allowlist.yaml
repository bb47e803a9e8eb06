# Load with amptune.apply(model, "fp32_allowlist.yaml"), before DDP and torch.compile.
format: 1
precision: fp16
fp32:
  # overflow at amptune/examples/shapes.py:87  set_loss: 112896 does not fit fp16 (max 65504), so loss_mask is 0; in fp32 it is 3.324
  - function: amptune.examples.shapes.set_loss
