"""Over random timelines, limits are exact, and Retry-After is neither too early nor too late.

Each test compares the policy with a naive model that records every admitted request.
"""

import random
import time
from dataclasses import dataclass
from datetime import datetime
from math import ceil
from zoneinfo import ZoneInfo

import pytest

from ra_django.engine.decision import Decision
from ra_django.engine.policy import apply_response_status, decide
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.options import Options
from ra_django.rules.rates import Rate
from ra_django.rules.ruleset import MatchedRules, RuleSet
from ra_django.rules.schema import LimitRow, RuleRows, WindowRow
from ra_django.stores.memory import MemoryStore

START_TIME = 1_800_000_000.0
# Its clocks go forward on 28 March 2027, and back on 31 October.
BERLIN = ZoneInfo("Europe/Berlin")


@dataclass(frozen=True, kw_only=True)
class Interval:
    start: float
    end: float


class RateModel:
    """Sliding-window rates and maintenance windows, for requests that each cost 1."""

    def __init__(self, *, rates, windows):
        self._rates = rates
        self._windows = windows
        self.admission_times = []

    def would_admit(self, timestamp, *, allow_merging=False):
        """`allow_merging` adds 1/64 to the period of a limit above 64, as a store may."""
        if any(window.start <= timestamp < window.end for window in self._windows):
            return False
        for rate in self._rates:
            period = rate.period
            if allow_merging and rate.requests > 64:
                period *= 1 + 1 / 64
            used = sum(admitted_at + period > timestamp for admitted_at in self.admission_times)
            if used >= rate.requests:
                return False
        return True


@dataclass(frozen=True, kw_only=True)
class Admission:
    timestamp: float
    cost: int
    decision: Decision


def get_berlin_month(timestamp):
    return datetime.fromtimestamp(timestamp, BERLIN).month


class QuotaModel:
    """A sliding hourly limit and a limit per calendar month, for requests with costs."""

    def __init__(self, *, hourly_limit, monthly_limit):
        self._hourly_limit = hourly_limit
        self._monthly_limit = monthly_limit
        self.admissions = []

    def would_admit(self, timestamp, *, cost):
        month = get_berlin_month(timestamp)
        hourly_total = cost
        monthly_total = cost
        for admission in self.admissions:
            if admission.timestamp + 3600 > timestamp:
                hourly_total += admission.cost
            if get_berlin_month(admission.timestamp) == month:
                monthly_total += admission.cost
        return hourly_total <= self._hourly_limit and monthly_total <= self._monthly_limit


class PolicyRunner:
    """Runs the policy for one client. Assigning `now` sets the clock."""

    def __init__(self, monkeypatch, rule_set, *, now=START_TIME):
        self.now = now
        self.store = MemoryStore()
        self._rule_set = rule_set
        monkeypatch.setattr(time, "time", lambda: self.now)

    def make_decision(self, *, cost=1, peek=False):
        costs = dict.fromkeys(self._rule_set.limits, cost)
        all_rules = [*self._rule_set.windows, *self._rule_set.limits]
        rules = MatchedRules(self._rule_set, all_rules, costs=costs)
        return decide(rules, ClientIdentity(), self.store, self.now, peek=peek)


def build_rule_set(*, rates, windows=(), retry_after_form="seconds"):
    window_rows = [
        WindowRow(name=f"w{window.start}", starts_at=window.start, ends_at=window.end, spread=0)
        for window in windows
    ]
    limit_rows = [
        LimitRow(id=index, name=f"l{index}", rate=f"{rate.requests}/{rate.period}s")
        for index, rate in enumerate(rates)
    ]
    options = Options(retry_after_form=retry_after_form)
    return RuleSet(options, RuleRows(windows=window_rows, limits=limit_rows))


def get_retry_time(refusal, *, refused_at, retry_after_form):
    """Return when a client that obeys the Retry-After header retries."""
    if retry_after_form == "date":
        return ceil(refusal.retry_at)
    return refused_at + refusal.retry_after


@pytest.mark.parametrize("retry_after_form", ["seconds", "date"])
@pytest.mark.parametrize("seed", range(25))
def test_limits_are_exact_and_retry_after_is_the_first_admitted_second(
    monkeypatch, seed, retry_after_form
):
    rng = random.Random(seed)
    limits = rng.sample([1, 2, 7, 64, 65, 90], rng.randint(1, 2))
    rates = [Rate(limit, rng.choice([1, 5, 30, 64])) for limit in limits]
    starts = [START_TIME + rng.randrange(400) / 4 for _ in range(rng.randint(0, 3))]
    windows = [Interval(start=start, end=start + rng.randrange(1, 80) / 4) for start in starts]
    rule_set = build_rule_set(rates=rates, windows=windows, retry_after_form=retry_after_form)
    runner = PolicyRunner(monkeypatch, rule_set)
    model = RateModel(rates=rates, windows=windows)
    refusal_count = 0
    for _ in range(500):
        runner.now += rng.choice([0, 0, 0, rng.random() / 50, rng.random() / 50, rng.random()])
        if rng.random() < 0.9 and runner.make_decision().refusal is None:
            assert model.would_admit(runner.now)
            model.admission_times.append(runner.now)
            continue
        refusal = runner.make_decision(peek=True).refusal
        if refusal is None:
            continue

        refusal_count += 1
        refused_at = runner.now
        retry_at = get_retry_time(refusal, refused_at=refused_at, retry_after_form=retry_after_form)
        assert not model.would_admit(refused_at, allow_merging=True)
        if retry_at - 1 > refused_at:
            assert not model.would_admit(retry_at - 1, allow_merging=True)
        runner.now = retry_at
        assert runner.make_decision(peek=True).refusal is None
        if rng.random() >= 0.03:  # usually, continue from the time of the refusal
            runner.now = refused_at
    assert refusal_count > 0 or len(model.admission_times) > 300


@pytest.mark.parametrize("limit", [1, 10, 64, 65, 100, 1000])
def test_a_steady_client_at_90_percent_of_the_rate_is_never_refused(monkeypatch, limit):
    runner = PolicyRunner(monkeypatch, build_rule_set(rates=[Rate(limit, 60)]))
    for _ in range(4 * limit):
        runner.now += 60 / limit / 0.9
        assert runner.make_decision().refusal is None


@pytest.mark.parametrize("retry_after_form", ["seconds", "date"])
@pytest.mark.parametrize("seed", range(6))
def test_costs_and_refunds_are_exact_across_a_dst_change_and_a_month_boundary(
    monkeypatch, seed, retry_after_form
):
    rng = random.Random(seed)
    start = datetime(2027, rng.choice([3, 10]), 27, tzinfo=BERLIN)
    monthly_limit = rng.choice([40, 300])
    row = LimitRow(id=1, name="quota", rate=f"20/h, {monthly_limit}/month", counts="successes")
    options = Options(retry_after_form=retry_after_form, time_zone=BERLIN.key)
    rule_set = RuleSet(options, RuleRows(limits=[row]))
    runner = PolicyRunner(monkeypatch, rule_set, now=start.timestamp())
    model = QuotaModel(hourly_limit=20, monthly_limit=monthly_limit)
    exceeded_rates = set()
    for _ in range(1400):
        runner.now += rng.choice([0, 0, rng.random() * 60, rng.random() * 3000])
        now = runner.now
        if model.admissions and rng.random() < 0.2:  # one of the last five fails, and is refunded
            failed = model.admissions.pop(rng.randrange(-min(len(model.admissions), 5), 0))
            apply_response_status(failed.decision, status=500, store=runner.store)

        cost = rng.choice([1, 1, 3, 10])
        decision = runner.make_decision(cost=cost)
        refusal = decision.refusal
        if refusal is None:
            assert model.would_admit(now, cost=cost)
            model.admissions.append(Admission(timestamp=now, cost=cost, decision=decision))
            continue

        retry_at = get_retry_time(refusal, refused_at=now, retry_after_form=retry_after_form)
        assert not model.would_admit(now, cost=cost)
        assert model.would_admit(retry_at, cost=cost)
        if retry_at - 1 > now:
            assert not model.would_admit(retry_at - 1, cost=cost)
        exceeded_rates.add(refusal.rate)

    admitted_months = {get_berlin_month(admission.timestamp) for admission in model.admissions}
    assert len(admitted_months) == 2
    assert f"{monthly_limit}/month" in exceeded_rates
