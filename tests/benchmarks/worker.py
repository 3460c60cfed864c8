"""One side in its own process, frozen except while it works, so that idle threads cannot spin."""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from benchmarks.install import PEER_PYTHON, PEERS

# CLBlast runs on the project's Python so that it gets the same OpenCL driver as we do.
ON_PROJECT_PYTHON = {"toolkit", "clblast", "fresh", "formats"}
THREAD_VARIABLES = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "POCL_CPU_MAX_CU_COUNT",
    "POCL_MAX_PTHREAD_COUNT",
]
BLAS_HANDICAPS = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}


class SideFailed(Exception):
    pass


class Worker:
    def __init__(self, name, threads):
        env = {key: value for key, value in os.environ.items() if key not in BLAS_HANDICAPS}
        env |= dict.fromkeys(THREAD_VARIABLES, str(threads))
        env["PYTHONPATH"] = os.pathsep.join(
            [str(Path(__file__).parents[1]), env.get("PYTHONPATH", "")]
        )
        env["TOOLKIT_HOME"] = str(PEERS / "home")  # so that no config of the user's is used
        env["PYTHONWARNINGS"] = "ignore:torch.quantize_per_tensor"  # deprecated, yet its fastest
        python = sys.executable if name in ON_PROJECT_PYTHON else PEER_PYTHON
        self.pipe, theirs = Pipe()
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", str(theirs.fileno()), str(threads)],
            env=env,
            pass_fds=[theirs.fileno()],
            process_group=0,  # so the system hangs up on it, even frozen, if we are killed
        )
        theirs.close()

    def ask(self, method, *args):
        """Call a method of the process's `Bench`."""
        self.process.send_signal(signal.SIGCONT)
        try:
            self.pipe.send((method, args))
            answer, failure = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise SideFailed(f"the process died with status {self.process.wait()}") from None
        self.process.send_signal(signal.SIGSTOP)
        if failure:
            raise SideFailed(failure)
        return answer

    def close(self):
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class Bench:
    def __init__(self, threads):
        self.threads, self.variants = threads, {}

    def load(self, side, inputs):
        """Build a side's variants, and return whether each is scored, by label."""
        if side.process == "toolkit":
            import toolkit

            toolkit.set_threads(self.threads)
        variants = {v.label: v for v in side(SimpleNamespace(threads=self.threads, **inputs))}
        self.variants |= variants
        return {label: variant.scored for label, variant in variants.items()}

    def result(self, label):
        variant = self.variants[label]
        return None if variant.self_timed else variant.read(variant.run())

    def time(self, label, seconds):
        """The median time of a call, over about `seconds` after a warm-up."""
        variant = self.variants[label]
        if variant.self_timed:
            return variant.run()
        warm_up = _samples(variant.run, 1, seconds / 3)
        if warm_up[0] > 2 * seconds:
            return warm_up[0]  # a call this long is its own warm-up
        batch = max(1, int(2e-4 / min(warm_up)))  # long enough to hide the clock's own cost
        return statistics.median(_samples(variant.run, batch, seconds))

    def clear(self):
        self.variants.clear()


def _samples(run, batch, seconds):
    samples, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not samples:
        for _ in range(batch):
            run()
        samples.append((time.perf_counter() - start) / batch)
    return samples


def serve(pipe, bench):
    with suppress(EOFError, ConnectionError):  # the scoreboard has gone
        while True:
            method, args = pipe.recv()
            try:
                reply = getattr(bench, method)(*args), None
            except Exception as error:
                reply = None, f"{type(error).__name__}: {error}"
            pipe.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Bench(int(sys.argv[2])))
