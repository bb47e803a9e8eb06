"""The kinds of workload, by name. Importing this loads none of them."""

import re
from pathlib import Path

KINDS = {
    "torch": "amptune.workloads.plain:TorchWorkload",
    "mmdet": "amptune.workloads.mmdet.workload:MMDetWorkload",
    "detectron2": "amptune.workloads.detectron2.workload:Detectron2Workload",
}


def guess_kind(config: Path) -> str:
    """Tell the frameworks' configs apart by their text, without running them."""
    if config.suffix != ".py":
        return "detectron2"
    text = config.read_text(errors="replace")
    if re.search(r"\b_base_\b|\bread_base\b|\bmm(det|engine)\b|\btrain_dataloader\b", text):
        return "mmdet"
    return "detectron2"
