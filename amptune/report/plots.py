"""The figures of the HTML pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd
from plotly import graph_objects as go

from amptune.report.loading import Study
from amptune.report.wording import settings_line
from amptune.study.records import Headroom, TrialRecord

GREEN, RED, AMBER, PURPLE, GREY, BLUE = "#1a7f4b", "#c62f2f", "#b26a00", "#7b4fbf", "#7a8494", "#1f63c4"
MAX_TERMS = 6
MAX_COMPONENTS = 10
# Shape as well as colour, for print and for colour-blind readers.
_MARKS = {
    "stable": (GREEN, "circle"),
    "diverged": (RED, "x"),
    "not-learning": (AMBER, "triangle-down"),
    "past the edge": (AMBER, "triangle-up"),
    "rank-fault": (RED, "diamond"),
    "out-of-memory": (PURPLE, "square"),
    "hang": (PURPLE, "hourglass"),
    "crash": (PURPLE, "cross"),
    "untested": (GREY, "circle-open"),
}


@dataclass(frozen=True)
class Plot:
    title: str
    spec: Any  # what Plotly.newPlot takes


def _plot(title: str, traces: Sequence[Any], height: int = 260, **layout: Any) -> Plot:
    grid = {"gridcolor": "#e6e9ee", "zeroline": False, "automargin": True, "exponentformat": "e"}
    figure = go.Figure(traces, {"template": "none", "xaxis": grid, "yaxis": grid})
    figure.update_layout(
        height=height,
        margin={"l": 10, "r": 10, "t": 30, "b": 10},
        font={"family": "system-ui, sans-serif", "size": 12, "color": "#1d2430"},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        **layout,
    )
    return Plot(title, figure.to_plotly_json())


def trial_map(study: Study) -> Plot:
    """Each trial at its rate, in a row for its precision and batch size."""

    def row(record: TrialRecord) -> str:
        settings = record.settings
        return f"{settings.precision}, batch {settings.batch_size}" + f", {settings.gpus} GPUs" * (settings.gpus > 1)

    def scatter(name: str, records: list[TrialRecord], **marker: Any) -> go.Scatter:
        notes = [
            f"trial {r.number} ({r.stage}): {settings_line(r.settings)} {r.cause.kind if r.cause else ''}"
            for r in records
        ]
        x, y = [record.settings.lr for record in records], [row(record) for record in records]
        return go.Scatter(
            x=x, y=y, name=name, mode="markers", marker=marker, hovertext=list(map(escape, notes)), hoverinfo="text"
        )

    def verdict(record: TrialRecord) -> str:
        """Repair trials end before there is a reference to learn against; the edge has judged them since."""
        edge = study.result.edge if study.result else None
        config = study.result.config if study.result else None
        alike = config is not None and record.settings.loss_weights == config.loss_weights
        past_edge = edge is not None and alike and record.settings.lr >= edge.diverged
        return (
            "past the edge" if record.stable and record.settings.precision == "fp32" and past_edge else record.outcome
        )

    traces = [
        scatter(outcome, records, color=colour, symbol=symbol, size=11, opacity=0.8)
        for outcome, (colour, symbol) in _MARKS.items()
        if (records := [record for record in study.trials if verdict(record) == outcome])
    ]
    if study.winner is not None:
        traces.append(scatter("chosen", [study.winner], color=BLUE, symbol="circle-open", size=22, line={"width": 2}))
    order = sorted(study.trials, key=lambda r: (r.settings.precision, r.settings.batch_size, r.settings.gpus))
    rows = list(dict.fromkeys(map(row, reversed(order))))
    axes = {
        "xaxis": {"type": "log", "title": "learning rate"},
        "yaxis": {"categoryorder": "array", "categoryarray": rows},
    }
    return _plot("", traces, 130 + 32 * len(rows), showlegend=True, **axes)


def compared_runs(study: Study) -> list[TrialRecord]:
    """The half-precision run worth showing, and an fp32 run of the same settings and seed."""
    config = study.result.config if study.result else None
    examined = [record for record in study.trials if record.probed]
    shown = next((r for r in examined if config and r.settings.but(fp32=()) == config.but(fp32=())), None)
    shown = shown or next(iter(examined), None) or next(iter(study.trials), None)
    if shown is None:
        return []
    plain = shown.settings.but(precision="fp32", fp32=())
    references = [r for r in study.trials if r is not shown and r.seed == shown.seed and r.settings.precision == "fp32"]
    same = [r for r in references if r.settings == plain] or sorted(
        (r for r in references if r.stable), key=lambda r: abs(r.settings.lr - plain.lr)
    )
    return [*same[:1], shown]


def loss_curves(study: Study, runs: list[TrialRecord]) -> list[Plot]:
    logs = [(record, [s for s in study.folder.steps(record.number) if not s.skipped]) for record in runs]
    terms = list(dict.fromkeys(term for _, steps in logs for entry in steps for term in entry.losses))
    plots = []
    for term in terms[:MAX_TERMS]:
        traces = [
            go.Scatter(
                x=[entry.step for entry in steps],
                y=[entry.losses.get(term) for entry in steps],
                name=f"{record.settings.precision}, lr {record.settings.lr:.3g}",
                mode="lines",
                line={"color": BLUE, "width": 1.5} if record is runs[-1] else {"color": "#b9c0cb", "width": 5},
            )
            for record, steps in logs
        ]
        plots.append(_plot(term, traces, 230, showlegend=True, xaxis={"title": "step"}))
    return plots


def loss_scale(study: Study, record: TrialRecord) -> Plot | None:
    steps = [entry for entry in study.folder.steps(record.number) if entry.loss_scale]
    if not steps:
        return None
    scales = [entry.loss_scale or 0.0 for entry in steps]
    skipped = [attempt for attempt, entry in enumerate(steps) if entry.skipped]
    traces = [
        go.Scatter(y=scales, name="loss scale", mode="lines", line={"color": BLUE, "shape": "hv"}),
        go.Scatter(x=skipped, y=[scales[i] for i in skipped], name="skipped", mode="markers", marker={"color": AMBER}),
    ]
    ticks = sorted(set(scales))[:: max(len(set(scales)) // 5, 1)]
    return _plot(
        "", traces, 220, xaxis={"title": "attempted step"}, yaxis={"type": "log", "tickvals": ticks, "tickformat": ","}
    )


def headroom(rows: Sequence[Headroom]) -> Plot | None:
    if not rows:
        return None
    rows = rows[:MAX_COMPONENTS][::-1]
    names, places = [escape(row.component) for row in rows], list(range(len(rows)))
    traces = [
        go.Scatter(
            x=[getattr(row, when) for row in rows], y=places, name=name, mode="markers", marker=marker, hovertext=names
        )
        for when, name, marker in (
            ("start", "first weights", {"color": GREY, "symbol": "circle-open", "size": 10}),
            ("end", "after the trial", {"color": BLUE, "size": 8}),
        )
    ]
    limit = {"name": "fp16's max", "mode": "lines", "line": {"color": RED, "dash": "dash"}}
    traces.append(go.Scatter(x=[rows[0].limit] * 2, y=[-0.5, len(rows) - 0.5], **limit))
    labels = [escape(row.component if len(row.component) < 26 else "…" + row.component[-24:]) for row in rows]
    axes = {"xaxis": {"type": "log", "title": "largest half value"}, "yaxis": {"tickvals": places, "ticktext": labels}}
    return _plot("", traces, 120 + 24 * len(rows), **axes)


def stability(frame: pd.DataFrame) -> Plot:
    known = frame.dropna(subset=["stable_rate"])
    rate, low, high = (known[f"stable_rate{end}"].astype(float) for end in ("", "_low", "_high"))
    errors = {"symmetric": False, "array": list(high - rate), "arrayminus": list(rate - low)}
    trace = go.Scatter(
        x=list(rate),
        y=[escape(str(s)) for s in known["study"]],
        mode="markers",
        error_x=errors,
        marker={"color": BLUE, "size": 10},
    )
    axes = {
        "xaxis": {"range": [-0.02, 1.02], "tickformat": ".0%"},
        "yaxis": {"type": "category", "autorange": "reversed"},
    }
    return _plot("", [trace], 100 + 36 * len(known), **axes)
