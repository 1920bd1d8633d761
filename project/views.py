import threading
import time
from datetime import timedelta
from itertools import count

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils import timezone
from django_ratelimit.decorators import ratelimit

from ra_django import set_retry_after

SHOP_WORKER_COUNT = 3
SHOP_WORKER_TIMEOUT_SECONDS = 1
BROWSE_SECONDS = 0.8
CHECKOUT_SECONDS = 0.05

_shop_workers = threading.Semaphore(SHOP_WORKER_COUNT)
_flaky_request_numbers = count(start=1)


def simulate_shop_work(request: HttpRequest) -> HttpResponse:
    """Occupy one of the simulated workers that browsing and checkout share, or return 504."""
    if not _shop_workers.acquire(timeout=SHOP_WORKER_TIMEOUT_SECONDS):
        return JsonResponse({"ok": False}, status=504)
    try:
        time.sleep(BROWSE_SECONDS if "browse" in request.path else CHECKOUT_SECONDS)
    finally:
        _shop_workers.release()
    return JsonResponse({"ok": True})


def return_ok(request: HttpRequest, **url_arguments: int) -> HttpResponse:
    return JsonResponse({"ok": True})


@ratelimit(key="ip", rate="3/m")  # type: ignore[untyped-decorator]
def return_ok_with_ratelimit(request: HttpRequest) -> HttpResponse:
    return JsonResponse({"ok": True, "counted_by": "django-ratelimit"})


def fail_twice_then_succeed(request: HttpRequest) -> HttpResponse:
    """Return 503, 503, 200 in a cycle. `?wait=3` and `?form=date` set the Retry-After."""
    wait_seconds = request.GET.get("wait", "1")
    form = request.GET.get("form", "seconds")
    is_valid_wait = wait_seconds.isdecimal() and len(wait_seconds) <= 4
    if not is_valid_wait or form not in ("seconds", "date"):
        return JsonResponse({"error": "wait is 0 to 9999; form is seconds or date"}, status=400)
    if next(_flaky_request_numbers) % 3 == 0:
        return JsonResponse({"ok": True})
    # Truncate to a whole second, as the Date header does, so that both forms give the same delay.
    retry_at = timezone.now().replace(microsecond=0) + timedelta(seconds=int(wait_seconds))
    return set_retry_after(JsonResponse({"ok": False}, status=503), retry_at, form=form)
