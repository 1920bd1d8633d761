"""The responses that we send instead of the view's: refusals, and a bypass link's redirect."""

import json
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from math import ceil
from typing import NamedTuple

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import get_script_prefix
from django.utils import translation
from django.utils.encoding import escape_uri_path, iri_to_uri
from django.utils.http import escape_leading_slashes

from ra_django import compat
from ra_django.conf import clear_on_setting_change
from ra_django.engine.decision import Decision, Refusal, RefusalKind
from ra_django.http.headers import format_retry_after
from ra_django.http.identity import RequestIdentity
from ra_django.http.lingering_close import drain_request_body
from ra_django.http.quota_headers import (
    CORS_EXPOSE_HEADER,
    add_quota_headers,
    expose_headers_to_cors,
)
from ra_django.http.refusal_page import (
    get_content_security_policy,
    get_refusal_text,
    render_refusal_page,
)
from ra_django.rules.compiled import MaintenanceRule

_NO_STORE = {"Cache-Control": "no-store"}


@dataclass(frozen=True, slots=True)
class _RenderedRefusal:
    body: bytes
    content_type: str
    header_entries: dict[str, tuple[str, str]]  # as in `compat.get_header_entries`


class _VisibleRefusal(NamedTuple):
    """The fields of a Refusal that affect the response. A flood shares one, and one rendering."""

    status: int
    kind: RefusalKind
    retry_after: int
    retry_at: int  # 0 if the response does not show it
    uses_http_date: bool
    message: str
    rate: str
    ends_at: float


class RefusalResponse(HttpResponse):
    def __setitem__(self, header: str, value: str | bytes | int) -> None:
        super().__setitem__(header, value)
        if header.lower() == CORS_EXPOSE_HEADER.lower():
            expose_headers_to_cors(self)  # django-cors-headers replaces the list with its own


class _UploadRefusalResponse(RefusalResponse):
    """Refuses a request with a body, which it drains when it is closed."""

    def __init__(self, request: HttpRequest, rendered: _RenderedRefusal, status: int) -> None:
        super().__init__(rendered.body, rendered.content_type, status)
        self._refused_request = request
        # The connection is half-closed before the server could mark the end of the response.
        self["Content-Length"] = len(rendered.body)

    def close(self) -> None:
        drain_request_body(self._refused_request)
        super().close()


def build_decision_response(identity: RequestIdentity, decision: Decision) -> HttpResponse:
    """Return the response for a decision that refuses."""
    if identity.is_preflight or not decision.refusal:
        # A browser hides a refused preflight, but shows the refusal of the request itself.
        return HttpResponse(status=204, headers=_NO_STORE)
    response = build_refusal(identity.request, decision.refusal, as_html=identity.prefers_html)
    if decision.most_restrictive:
        add_quota_headers(response, decision.most_restrictive, decision.results)
    return response


def build_refusal(request: HttpRequest, refusal: Refusal, *, as_html: bool) -> HttpResponse:
    """Return `refusal` as an HTML page or as problem+json."""
    visible_refusal = _VisibleRefusal(
        refusal.status,
        refusal.kind,
        refusal.retry_after,
        ceil(refusal.retry_at) if as_html or refusal.uses_http_date else 0,
        refusal.uses_http_date,
        refusal.message,
        refusal.rate,
        refusal.ends_at,
    )
    is_get = request.method == "GET"
    # The page reloads when the window ends, unless that would repeat a POST.
    auto_reload = as_html and is_get and refusal.kind is RefusalKind.WINDOW
    language = getattr(request, "LANGUAGE_CODE", None)
    rendered = _render_refusal(visible_refusal, as_html, auto_reload, language)
    response: HttpResponse
    if request.META.get("CONTENT_LENGTH"):
        response = _UploadRefusalResponse(request, rendered, refusal.status)
    else:
        response = RefusalResponse(rendered.body, rendered.content_type, refusal.status)
    compat.get_header_entries(response).update(rendered.header_entries)
    if auto_reload:
        # Without a URL, a browser at a #fragment would only scroll to it again.
        response.headers["Refresh"] = f"{refusal.retry_after}; url={_get_safe_url(request)}"
    if is_get and "HTTP_HX_BOOSTED" in request.META:
        # htmx does not show an error page, so make the browser load this one itself.
        response.headers["HX-Redirect"] = _get_safe_url(request)
    if "HTTP_ORIGIN" in request.META:
        expose_headers_to_cors(response)
    compat.suppress_request_log(request, response)
    return response


def build_plain_refusal(request: HttpRequest, *, status: int, retry_after: int) -> HttpResponse:
    """Return a refusal that needs no template or setting, for use after an internal error."""
    response = HttpResponse(
        HTTPStatus(status).phrase, content_type="text/plain", status=status, headers=_NO_STORE
    )
    if retry_after:
        response["Retry-After"] = retry_after
    compat.suppress_request_log(request, response)
    return response


def build_bypass_response(request: HttpRequest, window: MaintenanceRule) -> HttpResponse:
    """Set the window's bypass cookie, and redirect to the site's root."""
    response = HttpResponseRedirect(get_script_prefix(), headers=_NO_STORE)
    response.set_cookie(
        window.bypass_cookie_name,
        window.bypass_token,
        domain=settings.SESSION_COOKIE_DOMAIN,
        secure=request.is_secure(),
        httponly=True,
        samesite="Lax",
    )
    return response


@clear_on_setting_change
@lru_cache(1024)
def _render_refusal(
    visible_refusal: _VisibleRefusal, as_html: bool, auto_reload: bool, language: str | None
) -> _RenderedRefusal:
    refusal = Refusal(rule="", client="", **visible_refusal._asdict())
    headers = dict(_NO_STORE)
    with translation.override(language or settings.LANGUAGE_CODE):
        if as_html:
            text = render_refusal_page(refusal, auto_reload=auto_reload)
            content_type = "text/html; charset=utf-8"
            if policy := get_content_security_policy(text):
                headers["Content-Security-Policy"] = policy
        else:
            text = _format_problem_json(refusal)
            content_type = "application/problem+json"
    if refusal.retry_after:
        headers["Retry-After"] = format_retry_after(refusal)
    return _RenderedRefusal(
        body=text.encode(errors="replace"),
        content_type=content_type,
        header_entries={name.lower(): (name, value) for name, value in headers.items()},
    )


def _format_problem_json(refusal: Refusal) -> str:
    problem = {
        "type": "about:blank",
        "title": HTTPStatus(refusal.status).phrase,
        "status": refusal.status,
        "detail": get_refusal_text(refusal).message,
    }
    if refusal.retry_after:
        problem["retry_after"] = refusal.retry_after
    return json.dumps(problem)


def _get_safe_url(request: HttpRequest) -> str:
    """Return the request's path and query, escaped so that it cannot name another host."""
    return _format_url(request.path, request.META.get("QUERY_STRING", ""))


@lru_cache(256)  # `get_full_path` would be a tenth of the cost of a maintenance page
def _format_url(path: str, query: str) -> str:
    safe_path = escape_leading_slashes(escape_uri_path(path))
    return f"{safe_path}?{iri_to_uri(query)}" if query else safe_path
