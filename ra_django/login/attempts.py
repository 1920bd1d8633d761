"""The password checks that are made while a request is served."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from django.http import HttpRequest, HttpResponseBase
lazy from django.contrib.auth.base_user import AbstractBaseUser

from ra_django.engine.counters import CounterStore, Reservation
from ra_django.engine.decision import Decision
from ra_django.engine.rate_limits import count_failure
from ra_django.login.device_cookie import set_device_cookie

# The request that the middleware is serving. Some sites call `authenticate()` without passing it.
current_request: ContextVar[HttpRequest | None] = ContextVar("ra_django.request", default=None)

_REQUEST_ATTRIBUTE = "ra_django_login_attempts"


@dataclass(eq=False, repr=False, kw_only=True)
class LoginAttempt:
    """One call of `authenticate()` with a password."""

    usernames: tuple[str, ...]
    tenant_schema: str = ""
    decision: Decision
    store: CounterStore  # on which `decision` was made
    leases: Sequence[Reservation] = ()
    # Returns the user whose password was correct. It references the password, so it is dropped
    # when the attempt ends.
    get_authenticated_user: Callable[[], AbstractBaseUser | None] | None = None
    is_pending: bool = True  # until it fails, or its request ends

    def record_failure(self) -> None:
        self.is_pending = False
        if not self.decision.refusal:
            count_failure(self.decision.results, self.store)
        self.release_leases()  # only now, so that the failure is counted somewhere at all times

    def release_leases(self) -> None:
        leases = self.leases
        self.leases = ()
        if leases:
            self.store.refund_quota(leases)


def add_login_attempt(request: HttpRequest, attempt: LoginAttempt) -> None:
    vars(request).setdefault(_REQUEST_ATTRIBUTE, []).append(attempt)


def get_login_attempts(request: HttpRequest | None) -> Sequence[LoginAttempt]:
    return getattr(request, _REQUEST_ATTRIBUTE, ())


def has_login_attempts(request: HttpRequest) -> bool:
    return hasattr(request, _REQUEST_ATTRIBUTE)


def find_refused_login(request: HttpRequest) -> Decision | None:
    """Return the decision of the request's last refused attempt."""
    decisions = (attempt.decision for attempt in reversed(get_login_attempts(request)))
    return next((decision for decision in decisions if decision.refusal), None)


def end_login_attempts(request: HttpRequest, response: HttpResponseBase | None) -> None:
    """Release the attempts' leases, and after a successful one set the device cookie."""
    for attempt in get_login_attempts(request):
        user = attempt.get_authenticated_user() if attempt.get_authenticated_user else None
        attempt.get_authenticated_user = None
        attempt.is_pending = False
        attempt.release_leases()
        if response and user and not attempt.decision.refusal:
            set_device_cookie(request, response, user, attempt.usernames, attempt.tenant_schema)


@contextmanager
def release_login_leases_on_exit() -> Iterator[None]:
    """Release the leases of attempts made in the block, rather than at the end of the request."""
    request = current_request.get()
    earlier_count = len(get_login_attempts(request))
    yield
    for attempt in get_login_attempts(request)[earlier_count:]:
        attempt.release_leases()
