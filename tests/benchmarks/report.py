"""Outcomes as lines of a plain or Markdown table."""

from collections import defaultdict
from statistics import geometric_mean, median

from benchmarks.race import BANDWIDTH_SHARE

COLUMNS = {"case": 34, "ours": 8, "peer": 8, "fastest peer": 23, "ratio (range)": 19}
COLUMNS |= {"target": 8, "result": 6, "error: ours, peer": 17, "notes": 0}


def mean_ratio(outcomes):
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.ratios:
            groups[outcome.case.group or outcome.case.name].append(median(outcome.ratios))
    return geometric_mean(map(geometric_mean, groups.values())) if groups else None


def row_verdict(row, outcomes):
    verdicts = {outcome.verdict for outcome in outcomes}
    if "FAILED" in verdicts:
        return "FAILED"
    mean_missed = row.mean_target and mean_ratio(outcomes) < row.mean_target
    return "MISSED" if "MISSED" in verdicts or mean_missed else "met"


class Report:
    def __init__(self, markdown):
        self.markdown = markdown

    def start(self, row, threads):
        self._table(f"{row.name}: {row.title} ({row.unit}, threads: {threads})", COLUMNS)

    def case(self, outcome):
        case, ours, peer, ratios = outcome.case, outcome.ours, outcome.peer, outcome.ratios
        notes = [
            f"{p.label}: {_speed(case, p)}, error {_error(p)}"
            for p in outcome.peers
            if not p.scored
        ]
        if ours and outcome.probes:
            notes.append(f"{outcome.bandwidth_share:.0%} of {outcome.bandwidth / 1e9:.1f} GB/s")
        self._line(
            case.name,
            _speed(case, ours),
            _speed(case, peer),
            peer.label if peer else "-",
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else "-",
            _target(case),
            outcome.verdict,
            f"{_error(ours)}, {_error(peer)}",
            "; ".join(notes + outcome.problems),
        )

    def summary(self, results):
        columns = {"row": 22, "geometric mean": 14, "target": 6, "cases met": 9, "result": 6}
        self._table("Summary", columns | {"notes": 0})
        for row, outcomes in results:
            mean, met = mean_ratio(outcomes), sum(o.verdict == "met" for o in outcomes)
            skipped = len(row.cases) - len(outcomes)
            self._line(
                row.name,
                f"{mean:.2f}" if mean else "-",
                f"{row.mean_target:g}" if row.mean_target else "-",
                f"{met} of {len(outcomes)}",
                row_verdict(row, outcomes),
                f"{skipped} cases not run" if skipped else "",
            )

    def _table(self, title, columns):
        self.widths = list(columns.values())
        print(f"\n### {title}\n" if self.markdown else f"\n{title}")
        self._line(*columns)
        if self.markdown:
            self._line(*["---"] * len(columns))

    def _line(self, *cells):
        cells = [" ".join(cell.split()) for cell in cells]
        if self.markdown:
            line = "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        else:
            line = " ".join(map(str.ljust, cells, self.widths)).rstrip()
        print(line, flush=True)


def _speed(case, entry):
    if not entry:
        return "-"
    if not case.timed:
        return f"{entry.seconds:.3g}"
    if case.work:
        return f"{case.work / entry.seconds / 1e9:.4g}"
    if entry.seconds >= 10:
        return f"{entry.seconds:.0f} s"
    return (
        f"{entry.seconds * 1e6:.3g} us" if entry.seconds < 1e-3 else f"{entry.seconds * 1e3:.0f} ms"
    )


def _error(entry):
    return "-" if not entry or entry.error is None else f"{entry.error:.3g}"


def _target(case):
    if case.limit:
        return f"{case.limit:g} s"
    return f"{case.target:.3g}" if case.target else f"{BANDWIDTH_SHARE:.0%} mem"
