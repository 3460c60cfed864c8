"""Check every side of a case, then time them in alternating rounds."""

import time
from dataclasses import dataclass, field
from statistics import median

from benchmarks import bandwidth
from benchmarks.board import Case
from benchmarks.worker import SideFailed, Worker

CONTENDER = 1.5  # a variant this near to the fastest peer in a first trial enters the rounds
BANDWIDTH_SHARE = 0.9
PAUSE = 0.005


@dataclass
class Entry:
    label: str
    worker: Worker | None
    scored: bool = True
    error: float | None = None
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self):
        return median(self.times)


@dataclass
class Outcome:
    case: Case
    ours: Entry | None = None
    peers: list[Entry] = field(default_factory=list)
    probes: list[Entry] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def peer(self):
        return min((p for p in self.peers if p.scored), key=lambda p: p.seconds, default=None)

    @property
    def ratios(self):
        """Our speed over the fastest peer's, round by round."""
        if not (self.ours and self.peer):
            return []
        return [
            theirs / ours for theirs, ours in zip(self.peer.times, self.ours.times, strict=True)
        ]

    @property
    def bandwidth(self):
        return max((bandwidth.BYTES / probe.seconds for probe in self.probes), default=None)

    @property
    def bandwidth_share(self):
        return self.case.traffic / self.ours.seconds / self.bandwidth if self.probes else 0

    @property
    def verdict(self):
        if not self.ours or (self.case.peers and not self.peer):
            return "FAILED"
        if self.case.limit:
            met = self.ours.seconds < self.case.limit
        else:
            met = self.case.target is not None and median(self.ratios) >= self.case.target
        return "met" if met or self.bandwidth_share >= BANDWIDTH_SHARE else "MISSED"


class Track:
    """Races cases on one thread count, and keeps the sides' processes between them."""

    def __init__(self, threads, rounds, seconds):
        self.threads, self.rounds, self.seconds, self.workers = threads, rounds, seconds, {}

    def race(self, case):
        try:
            return self._race(case)
        except SideFailed as failure:
            return Outcome(case, problems=[f"while timing: {failure}"])
        finally:
            for name, worker in list(self.workers.items()):
                try:
                    worker.ask("clear")
                except SideFailed:
                    self.workers.pop(name).close()

    def close(self):
        for worker in self.workers.values():
            worker.close()

    def _race(self, case):
        inputs, error_of = case.prepare()
        outcome = Outcome(case)

        def checked(side, tolerance):
            try:
                for entry in self._load(side, inputs):
                    result = entry.worker.ask("result", entry.label)
                    entry.error = None if result is None else error_of(result)
                    if result is None or entry.error <= tolerance or not entry.scored:
                        yield entry
                    else:
                        problem = f"is wrong: error {entry.error:.4g}, over {tolerance:.4g}"
                        outcome.problems.append(f"{entry.label} {problem}")
            except SideFailed as failure:
                outcome.problems.append(f"{side.__name__}: {failure}")

        outcome.ours = next(checked(case.ours, case.tolerance), None)
        lenient = max(case.tolerance, case.peer_tolerance)
        outcome.peers = self._contenders([e for side in case.peers for e in checked(side, lenient)])
        if case.traffic:
            outcome.probes = [e for probe in bandwidth.PROBES for e in self._load(probe, inputs)]

        entries = [e for e in [outcome.ours, *outcome.peers, *outcome.probes] if e]
        for _ in range(self.rounds):
            for entry in entries:
                entry.times.append(self._time(entry, self.seconds))
            entries.reverse()
        return outcome

    def _load(self, side, inputs):
        if side.process not in self.workers:
            self.workers[side.process] = Worker(side.process, self.threads)
        worker = self.workers[side.process]
        labels = worker.ask("load", side, inputs)
        return [Entry(label, worker, scored) for label, scored in labels.items()]

    def _contenders(self, peers):
        scored = [p for p in peers if p.scored]
        if len(scored) < 2:
            return peers
        trial = {p.label: self._time(p, self.seconds / 2) for p in scored}
        return [p for p in peers if trial.get(p.label, 0) <= CONTENDER * min(trial.values())]

    def _time(self, entry, seconds):
        time.sleep(PAUSE)
        return entry.worker.ask("time", entry.label, seconds)
