# Load with amptune.apply(model, "fp32_allowlist.yaml"), before DDP and torch.compile.
format: 1
precision: bf16
fp32: []
