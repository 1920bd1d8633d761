"""Times several contenders in interleaved rounds, so that noise affects them equally."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from statistics import median

from bench.sites import create_temporary_site
from bench.workload import Workload
from tests.harness.sites import ROOT

ROUND_COUNT = 21


@dataclass(frozen=True, kw_only=True)
class Contender:
    settings: dict
    workload: Workload
    expected_status: int = 200


@dataclass(frozen=True, kw_only=True)
class WarmUpResult:
    memory_growth_mb: float
    status_counts: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """Microseconds per request with and without the contender's middleware."""

    total_us: float
    baseline_us: float
    status_counts: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Medians over all rounds, in microseconds per request."""

    added_us: float
    total_us: float
    baseline_us: float


class WorkerProcess:
    """A running `bench.worker`. The constructor returns when the worker has warmed up."""

    def __init__(self, process, site, workload):
        self._process = process
        self.site = site
        self.warm_up_result = WarmUpResult(**self._send_message(asdict(workload)))

    def run_round(self, batch_size):
        return RoundResult(**self._send_message(batch_size))

    def _send_message(self, message):
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def start_worker(contender):
    with (
        create_temporary_site(contender.settings) as site,
        subprocess.Popen(
            [sys.executable, "-m", "bench.worker"],
            env=site.env,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        yield WorkerProcess(process, site=site, workload=contender.workload)


def _run_rounds(contenders, batch_size):
    rounds_by_name = {name: [] for name in contenders}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start_worker(contender))
            for name, contender in contenders.items()
        }
        for _ in range(ROUND_COUNT):
            for name, worker in workers.items():
                rounds_by_name[name].append(worker.run_round(batch_size))
    return rounds_by_name


def _check_statuses(name, rounds, expected_status):
    status_counts = sum((Counter(result.status_counts) for result in rounds), start=Counter())
    # Allow 5%, because a fixed-window limiter admits a refused client when its window resets.
    assert status_counts[str(expected_status)] >= 0.95 * status_counts.total(), (
        f"{name}: expected status {expected_status}, got {status_counts}"
    )


def compare_contenders(title, contenders, *, batch_size=1000):
    """Time `contenders`, a dict by name. Print a table, and return each one's Timing by name."""
    timings = {}
    for name, rounds in _run_rounds(contenders, batch_size).items():
        _check_statuses(name, rounds, expected_status=contenders[name].expected_status)
        timings[name] = Timing(
            added_us=median(result.total_us - result.baseline_us for result in rounds),
            total_us=median(result.total_us for result in rounds),
            baseline_us=median(result.baseline_us for result in rounds),
        )

    print(f"\n{title:58}   added   whole    bare (µs)")
    for name, timing in timings.items():
        columns = f"{timing.added_us:8.1f}{timing.total_us:8.1f}{timing.baseline_us:8.1f}"
        print(f"  {name:56}{columns}", flush=True)
    return timings


def print_ratio(label, ratio, *, maximum):
    outcome = "met" if ratio <= maximum else "MISSED"
    print(f"  => {label}: {ratio:.2f} (target {maximum:.2f}) {outcome}")
