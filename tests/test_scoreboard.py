"""The scoreboard's judgement, on made-up times and on sides that misbehave. No peer is needed."""

import os
from contextlib import closing

import numpy as np
import pytest

from benchmarks import bandwidth, worker
from benchmarks.board import Case, Row, Variant, relative_error, side
from benchmarks.products import product_error, repeat_rows
from benchmarks.race import Entry, Outcome, Track
from benchmarks.report import Report, mean_ratio, row_verdict
from benchmarks.rows import all_rows


def timed(ours, *peers, target=1.0, name="case", **options):
    case = Case(name, None, None, peers, target, **options)
    entries = [Entry(f"peer {i}", None, times=times) for i, times in enumerate(peers)]
    return Outcome(case, Entry("ours", None, times=ours), entries)


def test_the_ratio_is_the_median_against_the_fastest_peer():
    times = [1, 1, 2], [9, 9, 9], [2, 3, 2]
    assert timed(*times).ratios == [2, 3, 1]
    assert timed(*times, target=2).verdict == "met"
    assert timed(*times, target=2.1).verdict == "MISSED"


def test_a_peer_shown_for_comparison_does_not_count():
    outcome = timed([2], [1], [4])
    outcome.peers[0].scored = False
    assert outcome.ratios == [2]


@pytest.mark.parametrize("seconds, verdict", [(1.1, "met"), (1.2, "MISSED")])
def test_a_memory_bound_case_passes_near_the_bandwidth(seconds, verdict):
    outcome = timed([seconds], [1], target=2, traffic=bandwidth.BYTES)
    outcome.probes = [Entry("slow", None, times=[5]), Entry("fast", None, times=[1])]
    assert outcome.verdict == verdict


@pytest.mark.parametrize("seconds, verdict", [(0.4, "met"), (0.6, "MISSED")])
def test_a_time_limit_needs_no_peer(seconds, verdict):
    assert timed([seconds], target=None, limit=0.5).verdict == verdict


def test_the_mean_weighs_groups_equally_and_has_its_own_target():
    outcomes = [timed([1], [ratio], group=group) for ratio, group in [(2, "a"), (8, "a"), (1, "b")]]
    assert mean_ratio(outcomes) == pytest.approx(2)
    assert row_verdict(Row("", "", "", [], mean_target=1.9), outcomes) == "met"
    assert row_verdict(Row("", "", "", [], mean_target=2.1), outcomes) == "MISSED"


def test_markdown_line(capsys):
    report = Report(markdown=True)
    report.start(Row("row", "Title", "GFLOP/s", []), threads=2)
    report.case(timed([1, 1, 2], [2, 3, 2], name="a|b", work=4e9))
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == r"| a\|b | 4 | 2 | peer 0 | 2.00 (1.00-3.00) | 1 | met | -, - |  |"


def test_a_product_is_checked_in_every_column():
    x, rows = np.arange(6.0).reshape(2, 3), np.arange(9.0).reshape(3, 3)
    error, got = product_error(x, rows, 10), x @ repeat_rows(rows, 10).T
    assert error(got) == 0
    got[1, 9] += 1
    assert error(got) > 1e-3


def test_case_names_are_unique_within_a_row():
    for row in all_rows().values():
        assert len({case.name for case in row.cases}) == len(row.cases) > 0


@side("a")
def right(d):
    yield Variant("right", lambda: d.x * 2)


@side("b")
def right_peer(d):
    yield Variant("right peer", lambda: d.x + d.x)


@side("b")
def wrong(d):
    yield Variant("off", lambda: d.x)
    yield Variant("nan", lambda: d.x * np.nan)


@side("a")
def raises(d):
    yield Variant("raises", lambda: 1 / 0)


@side("a")
def dies(d):
    yield Variant("dies", lambda: os._exit(3))


@pytest.fixture(scope="module")
def race():
    def prepare():
        return {"x": np.ones(4)}, lambda got: relative_error(np.full(4, 2), got)

    with pytest.MonkeyPatch.context() as patch, closing(Track(1, 2, 0.001)) as track:
        patch.setattr(worker, "ON_PROJECT_PYTHON", {"a", "b"})
        yield lambda ours, *peers: track.race(Case("case", prepare, ours, peers, target=1e-9))


@pytest.mark.parametrize(
    "ours, problem", [(wrong, "off is wrong"), (raises, "ZeroDivision"), (dies, "status 3")]
)
def test_our_fault_fails_one_case_only(race, ours, problem):
    outcome = race(ours, right_peer)
    assert outcome.verdict == "FAILED"
    assert problem in outcome.problems[0]
    assert race(right, right_peer).verdict == "met"


def test_a_wrong_peer_is_named_and_not_timed(race):
    outcome = race(right, wrong, right_peer)
    assert [peer.label for peer in outcome.peers] == ["right peer"]
    assert [problem.split()[0] for problem in outcome.problems] == ["off", "nan"]
    assert len(outcome.ratios) == 2
    assert race(right, wrong).verdict == "FAILED"
