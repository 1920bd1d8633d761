"""The form of a client override."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.admin.forms import ConsoleForm
from ra_django.http.identity import RequestIdentity
from ra_django.http.key_hashing import hash_account, hash_api_key, hash_field
from ra_django.models import ClientOverride, RateLimit, ThrottledRequest
from ra_django.models.overrides import get_users_by_client_key
from ra_django.persistence.database import get_primary_queryset
from ra_django.rules.addresses import NetworkIndex
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.normalization import normalize_text, strip_quotes
from ra_django.rules.overrides import parse_client_key
lazy from ra_django.contrib.users import SESSION_USER_FINDER
lazy from ra_django.presentation.client_lookup import find_user, strip_header_name

DEFAULT_BLOCK_DURATION = timedelta(days=1)
_PLAIN_TEXT_KINDS = (ClientKind.IP, ClientKind.HOST)


def find_applicable_limit_names(override: ClientOverride) -> list[str] | None:
    """Return the limits whose key can identify the override's client.

    Return None for an address or a user, which every limit can identify.
    """
    client_kind = override.client_key.kind
    if client_kind in (ClientKind.IP, ClientKind.USER):
        return None
    client_kinds = [client_kind]
    if client_kind == ClientKind.API_KEY:
        client_kinds.append(ClientKind.USER)  # django-ninja may supply a token instead of a user
    limits = [override.limit] if override.limit else RateLimit.objects.using_primary()
    names = []
    for limit in limits:
        with suppress(ValidationError):  # a broken limit identifies nobody
            key = limit.compile_rule().key
            parts = key.parts or [key]
            if any(part.produces_client_kind(kind) for part in parts for kind in client_kinds):
                names.append(limit.name)
    return names


class OverrideForm(ConsoleForm):
    """Edits the stored client key as two fields: its kind, and the value as operators know it."""

    kind = forms.ChoiceField(
        label=_("Kind of client"),
        choices=[
            ("ip", _("Address or network")),
            ("user", _("User")),
            ("key", _("Header value, such as an API key")),
            ("field", _("Form or query value")),
            ("account", _("Name at sign-in")),
            ("host", _("Host")),
        ],
    )
    client = forms.CharField(
        label=_("Client"),
        max_length=8192,
        widget=forms.TextInput({"class": "vTextField", "autocomplete": "off"}),
        help_text=_(
            "192.0.2.7, 192.0.2.0/24, a username, or a pasted key. A key is kept only as a hash."
        ),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["confirm"].label = gettext("Yes, block me too")
        client_key = ClientKey(
            self.instance.client_key if self.instance.pk else self.initial.get("client", "")
        )
        self.initial["kind"] = client_key.kind
        if user := get_users_by_client_key([client_key]).get(client_key):
            self.initial["client"] = user.get_username()
        else:
            self.initial["client"] = (
                client_key.value if client_key.kind in _PLAIN_TEXT_KINDS else client_key
            )
        action_field = self.fields.get("action")
        if not self.instance.pk and isinstance(action_field, forms.ChoiceField):
            # Any action is harmful if it is saved by accident, so none is preselected.
            action_field.initial = None
            action_field.choices = [("", "---------"), *action_field.choices]  # type: ignore[misc]
            if self.initial.get("action") == "block":
                self.initial["expires_at"] = timezone.now() + DEFAULT_BLOCK_DURATION

    def clean_client(self) -> str:
        """Return the client key to store. A value that may be secret is hashed."""
        kind = self.cleaned_data.get("kind")
        text = strip_quotes(normalize_text(self.cleaned_data["client"]))
        prefix = f"{kind}:"
        if kind in _PLAIN_TEXT_KINDS:
            return parse_client_key(prefix + text.removeprefix(prefix))
        if text.startswith(prefix):
            # Either a client key from the dashboard, or a raw value with the same prefix.
            with suppress(ValidationError):
                client_key = parse_client_key(text)
                if kind != ClientKind.USER or self._is_known_user(client_key):
                    return client_key
        if kind == ClientKind.USER:
            return ClientKey.from_value(ClientKind.USER, find_user(text).pk)
        if kind == ClientKind.ACCOUNT:
            return hash_account(text)[0]
        if kind == ClientKind.API_KEY:
            return hash_api_key(strip_header_name(text))[0]
        return hash_field(text)[0]

    def _is_known_user(self, client_key: ClientKey) -> bool:
        """A user of a tenant or of an API has no row here, but may be in the log."""
        return (
            client_key == self.instance.client
            or "@" in client_key
            or client_key in get_users_by_client_key([client_key])
            or get_primary_queryset(ThrottledRequest).filter(client=client_key).exists()
        )

    def full_clean(self) -> None:
        super().full_clean()
        if self.is_bound and not self.errors and find_applicable_limit_names(self.instance) == []:
            message = gettext(
                "No limit here has a key that reads this kind of client, so the override would do "
                "nothing. Choose a limit that has, or override the address or the user."
            )
            self.add_error("limit", message)

    def get_confirmation_prompt(self) -> str:
        is_new_block = self.instance.action == "block" and {"client", "action"} & set(
            self.changed_data
        )
        if is_new_block and self._matches_operator():
            return gettext("This blocks you too, though never from the admin.")
        return ""

    def _matches_operator(self) -> bool:
        identity = RequestIdentity(self.request, SESSION_USER_FINDER)
        override = self.instance.compile_rule()
        if identity.user and identity.user.client_key == override.client_key:
            return True
        return override.network is not None and identity.address in NetworkIndex(
            [(override.network, override)]
        )
