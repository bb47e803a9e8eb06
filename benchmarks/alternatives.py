"""Which corpus cases do the usual tools detect and locate? Run `benchmarks.corpus` first, for amptune's column.

Each tool watches a plain loop for 60 steps, as many as amptune's longest trial. A training that raises by
itself counts as detected for all, and as located where the traceback has the line. A tool locates a
fault if it names the line at fault or, for DebugUnderflowOverflow, the module that holds it.
"""

import io
import itertools
import json
import math
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext, redirect_stdout
from tempfile import TemporaryDirectory

import torch
from transformers.debug_utils import DebugUnderflowOverflow

from benchmarks import plain
from benchmarks.corpus import ANSWERS
from tests.corpus.cases import CASES, Case

TOOLS = ("NaN-loss check", "detect_anomaly", "DebugUnderflowOverflow")


def watch(case: Case, tool: str, blamed: dict) -> tuple[bool, bool]:
    with TemporaryDirectory() as folder:
        live = plain.live_task(case.spec(folder))
    debugger = DebugUnderflowOverflow(live.model) if tool == "DebugUnderflowOverflow" else None
    with warnings.catch_warnings(record=True) as said, redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly() if tool == "detect_anomaly" else nullcontext():
                values = list(itertools.islice(plain.losses(live), 60))
        except Exception:
            if debugger is not None and debugger.detected_overflow:
                headings = [line.split() for line in printed.getvalue().splitlines() if line.startswith(" " * 18)]
                return True, bool(blamed["module"]) and headings[-1][:1] == [blamed["module"]]
            text = traceback.format_exc() + "".join(str(warning.message) for warning in said)
            return True, bool(blamed["source"]) and blamed["source"] in text
    return tool == TOOLS[0] and not all(map(math.isfinite, values)), False


def main() -> None:
    answers = json.loads(ANSWERS.read_text())
    rows: dict[str, Counter] = defaultdict(Counter)
    for case in CASES:
        answer, counts = answers[case.name], Counter(cases=1)
        for tool in TOOLS:
            counts[tool, "detects"], counts[tool, "locates"] = watch(case, tool, answer)
        counts.update({("amptune", key): answer[key] for key in ("detects", "locates", "cures")})
        for row in (case.row, "all faults") if case.kinds else ("healthy (false alarms)",):
            rows[row].update(counts)
    print(f"| Kind | Cases | {' | '.join(TOOLS)} | amptune |\n|---|---|---|---|---|---|")
    for row in sorted(rows, key=lambda row: (row.startswith("healthy"), row == "all faults")):
        verbs = ("detects",) if row.startswith("healthy") else ("detects", "locates", "cures")
        cells = (" / ".join(str(int(rows[row][tool, verb])) for verb in verbs) for tool in (*TOOLS, "amptune"))
        print(f"| {row} | {rows[row]['cases']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
