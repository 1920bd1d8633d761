"""The login limiter: an authentication backend that logs nobody in, and may stop the others."""

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth import BACKEND_SESSION_KEY, load_backend
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables
lazy from django.contrib.auth.base_user import AbstractBaseUser

from ra_django import compat
from ra_django.contrib import tenants
from ra_django.log import log_failure
from ra_django.login.credentials import extract_usernames
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.keys import KeyKind
from ra_django.rules.options import SIGN_IN_GUARD
lazy from ra_django.contrib.users import SESSION_USER_FINDER
lazy from ra_django.engine.decision import Decision
lazy from ra_django.engine.login import decide_with_leases
lazy from ra_django.login.attempts import LoginAttempt, add_login_attempt, current_request
lazy from ra_django.login.identity import LoginIdentity, build_account_keys
lazy from ra_django.rules.ruleset import MatchedRules
lazy from ra_django.runtime.factory import get_runtime
lazy from ra_django.runtime.runtime import Runtime

__all__ = ["SignInGuard"]

type _UserGetter = Callable[[], AbstractBaseUser | None]

# Several are kept, because a backend may itself call `authenticate()`.
_MAX_RECENT_ATTEMPTS = 4
_recent_attempts: ContextVar[tuple[LoginAttempt, ...]] = ContextVar(
    "ra_django.recent_attempts", default=()
)


class SignInGuard:
    """It has no `get_user`, so that nothing selects it as a session's backend."""

    @sensitive_variables()
    def authenticate(self, request: HttpRequest | None, **credentials: Any) -> None:
        _enforce_login_limits(request, credentials, compat.create_authenticated_user_getter())

    @sensitive_variables()
    async def aauthenticate(self, request: HttpRequest | None, **credentials: Any) -> None:
        get_user = compat.create_authenticated_user_getter()
        await sync_to_async(_enforce_login_limits)(request, credentials, get_user)


def count_failed_login(credentials: Mapping[str, object], **kwargs: object) -> None:
    """Receives `user_login_failed`."""
    usernames = extract_usernames(credentials)
    if usernames is None:
        return
    # Django masks an argument whose name looks like a secret's, even if it is the username.
    is_masked = set("".join(usernames)) == {"*"}
    for attempt in reversed(_recent_attempts.get()):
        if attempt.is_pending and (is_masked or attempt.usernames == usernames):
            try:
                attempt.record_failure()
            except Exception as error:
                log_failure("internal", "Could not count a failed login", error)
            return


def correct_session_backend(request: HttpRequest | None, **kwargs: object) -> None:
    """Receives `user_logged_in`. Code that passes the first backend means the first real one."""
    session = getattr(request, "session", {})
    if session.get(BACKEND_SESSION_KEY) == SIGN_IN_GUARD:
        paths = settings.AUTHENTICATION_BACKENDS
        real_paths = (path for path in paths if hasattr(load_backend(path), "get_user"))
        session[BACKEND_SESSION_KEY] = next(real_paths, "")


@sensitive_variables()
def _enforce_login_limits(
    passed_request: HttpRequest | None, credentials: Mapping[str, object], get_user: _UserGetter
) -> None:
    """Raise PermissionDenied, which stops the other backends, if a limit refuses the check."""
    usernames = extract_usernames(credentials)
    if usernames is None:
        return
    attempt = None
    try:
        for earlier_attempt in _recent_attempts.get():
            earlier_attempt.release_leases()
        runtime = get_runtime()
        request = current_request.get()
        if request is None:
            runtime.get_fresh_rule_set()
            request = passed_request if hasattr(passed_request, "path_info") else None
        if rules := runtime.matcher.match_login(request):
            tenant_schema = tenants.get_user_schema(request) if request else ""
            identity = _create_identity(runtime, request, usernames, tenant_schema)
            attempt = _start_attempt(runtime, rules, identity, usernames, tenant_schema, get_user)
            _record_decision(runtime, rules, identity, attempt.decision)
        else:
            _start_unlimited_attempt(runtime, usernames)
    except Exception as error:
        log_failure("internal", f"SignInGuard failed with {type(error).__name__}", error)
    if attempt and attempt.decision.refusal:
        raise PermissionDenied


def _create_identity(
    runtime: Runtime, request: HttpRequest | None, usernames: tuple[str, ...], tenant_schema: str
) -> ClientIdentity:
    if request is None:
        return ClientIdentity(hashed_keys={KeyKind.ACCOUNT: build_account_keys(usernames)})
    return LoginIdentity(
        request,
        SESSION_USER_FINDER,
        usernames=usernames,
        tenant_schema=tenant_schema,
        can_query_database=runtime.rule_source.is_database_available,
    )


def _start_attempt(
    runtime: Runtime,
    rules: MatchedRules,
    identity: ClientIdentity,
    usernames: tuple[str, ...],
    tenant_schema: str,
    get_user: _UserGetter,
) -> LoginAttempt:
    store = runtime.store
    served_request = current_request.get()
    if served_request:
        decision = decide_with_leases(rules, identity, store, time.time())
    else:  # only the middleware can tell that a check has succeeded, and release its leases
        decision = runtime.make_decision(rules, identity)
    attempt = LoginAttempt(
        usernames=usernames,
        tenant_schema=tenant_schema,
        decision=decision,
        store=store,
        leases=decision.leases,
        get_authenticated_user=get_user if served_request else None,
    )
    _add_recent_attempt(attempt)
    if served_request:
        add_login_attempt(served_request, attempt)
    return attempt


def _start_unlimited_attempt(runtime: Runtime, usernames: tuple[str, ...]) -> None:
    """Track a check that no limit covers, so that its failure is not taken for an earlier one's."""
    attempt = LoginAttempt(usernames=usernames, decision=Decision(), store=runtime.store)
    _add_recent_attempt(attempt)


def _add_recent_attempt(attempt: LoginAttempt) -> None:
    _recent_attempts.set((*_recent_attempts.get(), attempt)[-_MAX_RECENT_ATTEMPTS:])


def _record_decision(
    runtime: Runtime, rules: MatchedRules, identity: ClientIdentity, decision: Decision
) -> None:
    if not isinstance(identity, LoginIdentity):
        runtime.recorder.record_decision(decision, identity)
        return
    refusals = [decision.refusal] if decision.refusal else decision.dry_run_refusals
    if identity.can_query_database and any(
        ClientKey(refusal.client).find_part(ClientKind.ACCOUNT) for refusal in refusals
    ):
        identity.load_username_for_log(rules)
    runtime.record_decision(decision, identity)
