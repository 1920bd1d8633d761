"""The text of a refusal, and its HTML page."""

import base64
import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from django.template import Context, Engine, loader
from django.utils import timezone, translation
from django.utils.translation import gettext as _

from ra_django.engine.decision import Refusal, RefusalKind
from ra_django.log import log_failure
from ra_django.moments import to_datetime
from ra_django.rules.durations import describe_approximate_duration


@dataclass(frozen=True)
class RefusalText:
    title: str
    message: str


def get_refusal_text(refusal: Refusal) -> RefusalText:
    """Return the translated title, with the operator's message or else the default one."""
    if refusal.kind is RefusalKind.WINDOW:
        title = _("Down for maintenance")
        default_message = _("We are doing some work on the site.")
    elif refusal.status == 503:
        title = _("We are very busy")
        default_message = _("The site is taking all the requests that it can.")
    elif refusal.status == 429:
        title = _("Too many requests")
        default_message = _("You have sent more requests than we can accept.")
        if refusal.rate.endswith("/month"):
            default_message = _("Too little of this month's quota is left for this request.")
    else:
        title = _("Access blocked")
        default_message = _("The site's operator has blocked your requests.")
    return RefusalText(title=title, message=refusal.message or default_message)


def render_refusal_page(refusal: Refusal, *, auto_reload: bool) -> str:
    """Render without the request, so that no context processor can query the database."""
    text = get_refusal_text(refusal)
    context = {
        "status": refusal.status,
        "title": text.title,
        "message": text.message,
        "retry_after": refusal.retry_after,
        "retry_at": to_datetime(refusal.retry_at) if refusal.retry_after else None,
        "ends_at": to_datetime(refusal.ends_at) if refusal.ends_at else None,
        "wait": describe_approximate_duration(refusal.retry_after),
        "returns": auto_reload,
        "language": translation.get_language(),
        "right_to_left": translation.get_language_bidi(),
    }
    template_name = f"ra_django/{refusal.status}.html"
    # The page is cached for other clients, so it must not use this client's time zone.
    with timezone.override(None):
        try:
            return loader.render_to_string(template_name, context)
        except Exception as error:
            log_failure(
                "template", f"Cannot render {template_name}; using the built-in page", error
            )
            return _get_builtin_engine().get_template(template_name).render(Context(context))


def get_content_security_policy(html: str) -> str:
    """Return a policy that allows the built-in page's inline styles, or "" for another page."""
    if "<style data-ra-django>" not in html:
        return ""
    digests = (
        base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        for style in re.findall(r"<style[^>]*>(.*?)</style>", html, re.DOTALL)
    )
    style_sources = " ".join(f"'sha256-{digest}'" for digest in digests)
    return f"default-src 'none'; style-src 'self' {style_sources}; img-src * data:; font-src 'self'"


@cache
def _get_builtin_engine() -> Engine:
    template_directory = Path(__file__).parent.parent / "templates"
    return Engine(dirs=[str(template_directory)], libraries={"i18n": "django.templatetags.i18n"})
