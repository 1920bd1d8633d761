"""Turns a limit, a plan and an override into the counter requests for one client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ra_django.engine.counters import Persistence, RetryMode
from ra_django.engine.limit_requests import PeakRequest, RateLimitRequest
from ra_django.engine.penalties import PenaltyTracker
from ra_django.rules.calendar_periods import Month
from ra_django.rules.client_keys import ALL_CLIENTS, ClientKey
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.durations import CALENDAR_MONTH, DAY
from ra_django.rules.overrides import Override
from ra_django.rules.plans import Plan
from ra_django.rules.rates import MAX_COUNT, Rate, get_sustained_rate
from ra_django.rules.schema import CountMode

# All known devices of one account together may use this many times the account's rate.
DEVICE_RATE_MULTIPLIER = 5


class CounterSpec(NamedTuple):
    client_key: ClientKey
    rate: Rate
    is_address_rate: bool = False


def _select_persistence(rate: Rate, count_mode: CountMode) -> Persistence:
    if rate.period < DAY:
        return Persistence.NONE
    if rate.period == DAY:
        return Persistence.NEAR_LIMIT
    return Persistence.ON_USE if count_mode is CountMode.FAILURES else Persistence.QUOTA


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientQuota:
    """Everything that determines which rates a limit applies to one client."""

    rule: RateLimitRule
    plan: Plan
    client_keys: Sequence[ClientKey]
    override: Override | None = None  # never a block
    address_key: ClientKey | None = None  # None if the address rate does not apply
    month: Month | None = None  # required if any rate is per calendar month

    def create_rate_and_penalty_requests(
        self, *, cost: int = 1, is_preflight: bool = False, retry_mode: RetryMode = RetryMode.NONE
    ) -> list[RateLimitRequest]:
        """Return a request for each rate, the client's own first, and then any penalty checks."""
        rule = self.rule
        # A reserved slot is a number of seconds, and assumes that the retry is counted.
        if rule.uses_http_date or rule.penalty_steps or rule.count_mode is CountMode.FAILURES:
            retry_mode = RetryMode.NONE
        specs = dict.fromkeys(
            spec for key in self.client_keys for spec in self._build_counter_specs(key)
        )
        requests = [
            self._create_request(spec, cost, is_preflight=is_preflight, retry_mode=retry_mode)
            for spec in specs
        ]
        if rule.penalty_steps:
            first_requests: dict[tuple[str, str], RateLimitRequest] = {}
            for request in requests:
                first_requests.setdefault((request.counter, request.client), request)
            for request in first_requests.values():
                requests += PenaltyTracker(request).create_checks()
        return requests

    def create_peak_requests(self, requests: Sequence[RateLimitRequest]) -> list[PeakRequest]:
        """Return the requests that measure a dry-run limit, given its ordinary `requests`."""
        rule = self.rule
        if not rule.dry_run or self.override or self.plan is not rule.default_plan:
            return []
        return [
            PeakRequest.derive_from(
                request,
                counter=rule.peak_counter,
                rate=Rate(MAX_COUNT, request.rate.period),
                dry_run_group=rule.peak_counter,
                retry_mode=RetryMode.NONE,
                persistence=Persistence.NONE,
            )
            for request in requests[: len(rule.rates)]
        ]

    def _create_request(
        self, spec: CounterSpec, cost: int, *, is_preflight: bool, retry_mode: RetryMode
    ) -> RateLimitRequest:
        rule = self.rule
        rate = spec.rate
        # The address rate counts requests, not cost. It bounds how many keys a client can try.
        weight = 1 if spec.is_address_rate or is_preflight else min(cost, rate.requests)
        is_monthly = rate.period == CALENDAR_MONTH
        month = self.month if is_monthly else None
        return RateLimitRequest(
            counter=rule.address_counter if spec.is_address_rate else rule.counter,
            # Preflights have a separate quota.
            client=f"preflight {spec.client_key}" if is_preflight else spec.client_key,
            rate=rate,
            # A failure is only checked now, and counted when the response is known.
            cost=0 if rule.count_mode is CountMode.FAILURES else weight,
            period_name=month.name if month else "",
            dry_run_group=rule.counter if rule.dry_run else "",
            retry_mode=retry_mode,
            supports_fixed_window=rule.supports_fixed_window and not is_monthly,
            persistence=_select_persistence(rate, rule.count_mode),
            rule=rule,
            client_key=spec.client_key,
            plan_name=self.plan.name,
            month=month,
            is_address_rate=spec.is_address_rate,
        )

    def _build_counter_specs(self, client_key: ClientKey) -> list[CounterSpec]:
        """A stricter override adds to the plan's rates. Any other override replaces them."""
        plan_specs = [CounterSpec(client_key, rate) for rate in self.plan.rates]
        shared_specs = self._build_account_and_address_specs(client_key)
        if not (override := self.override):
            return plan_specs + shared_specs

        override_key = override.client_key if client_key == ALL_CLIENTS else client_key
        override_specs = [CounterSpec(override_key, rate) for rate in override.rates]
        if not override.is_stricter_than(self.plan):
            is_higher = get_sustained_rate(override.rates) > get_sustained_rate(self.plan.rates)
            return override_specs if is_higher else override_specs + shared_specs

        # Two rates with the same client and period share a counter, and the lower one applies.
        lowest_specs: dict[tuple[ClientKey, int, bool], CounterSpec] = {}
        for spec in (*override_specs, *plan_specs, *shared_specs):
            counter_id = (spec.client_key, spec.rate.period, spec.is_address_rate)
            if counter_id not in lowest_specs or spec.rate < lowest_specs[counter_id].rate:
                lowest_specs[counter_id] = spec
        return list(lowest_specs.values())

    def _build_account_and_address_specs(self, client_key: ClientKey) -> list[CounterSpec]:
        """Return the rates that the client shares with others: its account's or its address's."""
        specs = []
        address_key = self.address_key
        if self.rule.is_login_limit and (all_devices_key := client_key.get_all_devices_key()):
            # Each login can create a new device, which must not add attempts without bound.
            specs = [
                CounterSpec(all_devices_key, Rate(count * DEVICE_RATE_MULTIPLIER, period))
                for count, period in self.plan.rates
            ]
            address_key = client_key  # a known device does not share its address's rate
        if address_key:
            specs += [
                CounterSpec(address_key, rate, is_address_rate=True)
                for rate in self.rule.address_rates
            ]
        return specs
