"""The identity of a request that is checking a password."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import override

from cachetools import TTLCache, cached
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import DatabaseError
from django.http import HttpRequest

from ra_django.http.identity import RequestIdentity, UserFinder
from ra_django.http.key_hashing import hash_account
from ra_django.login.device_cookie import find_known_device
from ra_django.rules.client_keys import ClientKey
from ra_django.rules.identity import LogFields
from ra_django.rules.keys import Key, KeyKind
from ra_django.rules.ruleset import MatchedRules

# So that a flood of guesses at one account does not query for each refusal.
_USERNAME_CACHE_TTL = 10


class LoginIdentity(RequestIdentity):
    """Its `user` is the session's, if there is one. The account is from unverified credentials."""

    def __init__(
        self,
        request: HttpRequest,
        user_finder: UserFinder,
        *,
        usernames: tuple[str, ...],
        tenant_schema: str,
        can_query_database: bool,
    ) -> None:
        super().__init__(request, user_finder, can_query_database)
        self.has_ambiguous_key = len(usernames) > 1
        self._usernames = usernames
        self._logged_username = ""
        self._account_keys = build_account_keys(usernames, tenant_schema)
        if device := find_known_device(request, usernames, tenant_schema):
            self._account_keys = [
                key.with_device(device.user_pk, device.nonce) for key in self._account_keys
            ]

    def load_username_for_log(self, rules: MatchedRules) -> None:
        """Log the username only if it exists, since an unknown one may be a password."""
        # The cache's key has no username in it, for the same reason.
        cache_key = (rules, *self._account_keys, hash(self._usernames))
        self._logged_username = _find_existing_username(cache_key, self._usernames)

    @override
    def get_hashed_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        if key.kind is KeyKind.ACCOUNT:
            return self._account_keys
        return super().get_hashed_keys(key, rule_name)

    @override
    def get_log_fields(self) -> LogFields:
        log_fields = super().get_log_fields()
        log_fields.username = self._logged_username
        return log_fields


def build_account_keys(usernames: Sequence[str], tenant_schema: str = "") -> list[ClientKey]:
    return [key for username in usernames for key in hash_account(username, tenant_schema)]


@cached(
    TTLCache(maxsize=1024, ttl=_USERNAME_CACHE_TTL, timer=lambda: time.time()),
    key=lambda cache_key, _usernames: cache_key,
    lock=threading.Lock(),
)
def _find_existing_username(cache_key: object, usernames: Sequence[str]) -> str:
    user_model = get_user_model()
    field_name = user_model.USERNAME_FIELD
    with suppress(DatabaseError, ValueError, ValidationError):
        users = user_model._default_manager.filter(**{f"{field_name}__in": usernames})
        return str(next(iter(users.values_list(field_name, flat=True)[:1]), ""))
    return ""
