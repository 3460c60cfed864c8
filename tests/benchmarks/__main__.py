"""Our speed beside the fastest peer's. Exits with 1 if a case fails or gives a wrong result."""

import argparse
import os
import sys
from contextlib import closing

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # no thread of this process may spin beside a side

from benchmarks.board import HAS_AMX
from benchmarks.install import PEER_PYTHON, versions
from benchmarks.race import Track
from benchmarks.report import Report
from benchmarks.rows import all_rows


def arguments(rows):
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(rows))
    parser.add_argument(
        "-k", action="append", metavar="WORDS", help="cases whose name has all these words"
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds and, without -k, cases")
    parser.add_argument("--threads", type=int, default=cores, help="for every side")
    parser.add_argument("--markdown", action="store_true")
    parser.add_argument("--list", action="store_true", help="name the cases, and run nothing")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in rows]:
        parser.error(f"no row is called {unknown[0]}; choose from {', '.join(rows)}")
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    return args


def is_selected(case, args):
    if args.k:
        return any(all(word in case.name for word in words.split()) for words in args.k)
    return case.quick or not args.quick


def main():
    rows = all_rows()
    args = arguments(rows)
    plan = [
        (rows[name], cases)
        for name in args.rows or rows
        if (cases := [case for case in rows[name].cases if is_selected(case, args)])
    ]
    if not plan:
        return "No case matches. --list names them."
    if args.list:
        print("\n".join(f"{row.name}: {case.name}" for row, cases in plan for case in cases))
        return 0
    if not PEER_PYTHON.exists():
        return "The peers are not installed. Run `make bench`, or `python -m benchmarks.install`."

    print(f"Peers: {versions()}. AMX: {'yes' if HAS_AMX else 'no'}.")
    rounds, seconds = (3, 0.04) if args.quick else (5, 0.04)
    report, results = Report(args.markdown), []
    for row, cases in plan:
        threads, outcomes = row.threads or args.threads, []
        report.start(row, threads)
        with closing(Track(threads, rounds, seconds)) as track:
            for case in cases:
                outcomes.append(track.race(case))
                report.case(outcomes[-1])
        results.append((row, outcomes))
    report.summary(results)
    return int(any(o.verdict == "FAILED" for _, outcomes in results for o in outcomes))


if __name__ == "__main__":
    sys.exit(main())
