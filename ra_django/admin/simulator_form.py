"""The form of the “Try a request” page."""

import re
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from django import forms
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.http.request import HttpHeaders
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.presentation.client_lookup import find_user
from ra_django.rules.addresses import parse_network
from ra_django.rules.keys import KeyKind, normalize_source_name
from ra_django.rules.methods import KNOWN_METHODS
from ra_django.rules.normalization import normalize_text, strip_quotes
from ra_django.rules.patterns import parse_patterns

_COMMON_METHODS = KNOWN_METHODS[:7]
_URL_WITHOUT_SCHEME = re.compile(r"([\w-]+\.)+[\w-]+(:\d+)?/")


@dataclass(frozen=True)
class SimulationInput:
    method: str
    url: SplitResult
    address: str
    user: AbstractBaseUser | AnonymousUser
    key_value: str  # stands for any API key, field value or account name that a rule reads
    headers: dict[str, str]  # keyed as in request.META


class SimulatorForm(forms.Form):
    method = forms.ChoiceField(
        label=_("Method"), choices=[(name, name) for name in _COMMON_METHODS]
    )
    path = forms.CharField(label=_("Path or URL"), max_length=2000, initial="/")
    address = forms.CharField(label=_("Address"), required=False)
    username = forms.CharField(label=_("Signed in as"), required=False, max_length=255)
    key = forms.CharField(
        label=_("Key, field or account"),
        required=False,
        max_length=8192,
        widget=forms.TextInput({"autocomplete": "off"}),
    )
    headers = forms.CharField(
        label=_("Headers"),
        required=False,
        max_length=8192,
        widget=forms.Textarea({"rows": 1, "placeholder": "User-Agent: GPTBot/1.2"}),
    )

    def clean_path(self) -> SplitResult:
        text = strip_quotes(normalize_text(self.cleaned_data["path"]))
        if _URL_WITHOUT_SCHEME.match(text):
            text = f"http://{text}"
        elif "://" not in text:
            text = "/" + text.lstrip("/")
        try:
            url = urlsplit(text)
        except ValueError:
            raise forms.ValidationError(gettext("That is not a path or a URL.")) from None
        return url._replace(path=unquote(parse_patterns(url.path or "/")[0].text))

    def clean_address(self) -> str:
        text = self.cleaned_data["address"]
        return str(parse_network(normalize_text(text)).network_address) if text else ""

    def clean_username(self) -> AbstractBaseUser | AnonymousUser:
        username = self.cleaned_data["username"]
        return find_user(username) if username else AnonymousUser()

    def clean_headers(self) -> dict[str, str]:
        headers = {}
        for line in normalize_text(self.cleaned_data["headers"]).splitlines():
            if not line.strip():
                continue
            raw_name, colon, value = line.partition(":")
            name = normalize_source_name(KeyKind.HEADER, raw_name.strip())
            if not (colon and name):
                raise forms.ValidationError(gettext("Write one a line, like User-Agent: GPTBot."))
            headers[HttpHeaders.to_wsgi_name(name)] = value.strip()
        return headers

    def get_simulation_input(self) -> SimulationInput:
        return SimulationInput(
            method=self.cleaned_data["method"],
            url=self.cleaned_data["path"],
            address=self.cleaned_data["address"],
            user=self.cleaned_data["username"],
            key_value=self.cleaned_data["key"],
            headers=self.cleaned_data["headers"],
        )
