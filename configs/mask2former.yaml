# COCO_ROOT=/path/to/coco/ amptune search configs/mask2former.yaml
name: mask2former
workload:
  kind: mmdet
  config: mask2former_small.py
base:
  precision: fp16
space:
  precision: [fp16]
budget: {steps: 8, scan_seconds: 5}
