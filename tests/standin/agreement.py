"""Put one workload of the corpus to the stand-in GPU and to the emulation."""

import amptune

# Where the stand-in's CPU kernels differ from CUDA's, and so from the emulation.
EXPLAINED = {
    **dict.fromkeys(
        ("stock_layers", "stock_layers-bf16"), "the stand-in has no fused LSTM cell, so the workload cannot run"
    ),
    "crowded_graph-bf16": "the stand-in sums in fp32 where CUDA's atomic adds round after every term",
}


def verdict(case, folder, launcher):
    result = amptune.search(case.spec(folder), folder / "study", launcher=launcher)
    faults = {(f.kind, f.file, f.line, f.sample) for f in result.findings if f.severity == "fault"}
    return result.backend, (result.status, faults)
