from django.http import HttpRequest

PRO_API_KEY = "demo-pro"


def get_plan(request: HttpRequest | None, user: object) -> str | None:
    """Return the plan of the request's API key. A real site would query its database."""
    if request is not None and request.headers.get("X-Api-Key") == PRO_API_KEY:
        return "Pro"
    return None
