"""The sheet of a benchmark that timed batches of streams."""

from onebit.checks.reports.sheet import Plot, Report, Sheet, bar, cell

_LANE_KEYS = ("concurrency", "depth", "sampling", "cache")
_TITLES = {
    "prefill": "Prefill tok/s",
    "decode": "Decode tok/s",
    "ttft": "First token ms",
    "aggregate": "Aggregate tok/s",
}


def _scale(metric: str) -> int:
    return 1000 if metric == "ttft" else 1


def _speedup(lane: Report) -> str:
    return "nothing was drafted" if lane["speedup"] is None else f"{lane['speedup']:.2f}x"


def _table(lanes: list[Report]) -> tuple[list[str], list[list[str]]]:
    headings = ["Streams", "Depth", "Lane", "Prompt", *_TITLES.values()]
    rows = [
        [str(lane[key]) for key in _LANE_KEYS] + [cell(lane, metric, _scale(metric)) for metric in _TITLES]
        for lane in lanes
    ]
    if any(lane["acceptance"] is not None for lane in lanes):
        headings.append("Accepted")
        for row, lane in zip(rows, lanes, strict=True):
            row.append("-" if lane["acceptance"] is None else f"{lane['acceptance']:.0%}")
    if any(lane["control"] for lane in lanes):
        headings += ["No draft", "Speed-up"]
        for row, lane in zip(rows, lanes, strict=True):
            row += [cell(lane["control"], "aggregate"), _speedup(lane)]
    return headings, rows


def _plot(lanes: list[Report], metric: str) -> Plot:
    bars = []
    for lane in lanes:
        label = f"{lane['concurrency']} x {lane['depth']}, {lane['sampling']}, {lane['cache']}"
        if lane[metric]:
            bars.append(bar(label, lane, metric, _scale(metric)))
        if lane["control"] and lane["control"][metric]:
            bars.append(bar(f"{label}, no draft", lane["control"], metric, _scale(metric), is_control=True))
    return Plot(f"{_TITLES[metric]} ({'lower' if metric == 'ttft' else 'higher'} is better)", bars)


def lanes_sheet(report: Report) -> Sheet:
    lanes = report["lanes"]
    method = (
        f"Workload {lanes[0]['workload']}, {lanes[0]['tokens']} tokens a stream. "
        f"Median of {report['repeats']} after a warm-up, with the range over the median in brackets. "
        "Decode is per stream; aggregate is completion tokens over the batch's wall time."
    )
    requests = [
        {key: lane[key] for key in _LANE_KEYS} | {"control": arm is not lane, "requests": sample["requests"]}
        for lane in lanes
        for arm in filter(None, (lane, lane["control"]))
        for sample in arm["samples"]
    ]
    return Sheet(*_table(lanes), method, [_plot(lanes, metric) for metric in reversed(_TITLES)], requests)
