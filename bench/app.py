"""The views, URLconf and middleware of the minimal site that the benchmarks measure."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from django.utils.decorators import async_only_middleware, sync_and_async_middleware
from django.views.decorators.csrf import csrf_exempt

# How many requests the pool and the service below handle at a time.
POOL_SIZE = 4
_service_slots = asyncio.Semaphore(POOL_SIZE)
_pool = ThreadPoolExecutor(POOL_SIZE)


@csrf_exempt
def return_ok(request, **url_arguments):
    return HttpResponse("ok")


async def return_ok_async(request):
    return HttpResponse("ok")


def compute_sum_of_squares(request):
    return HttpResponse(str(sum(number * number for number in range(200_000))))


def sleep_in_thread(request, milliseconds, page):
    time.sleep(milliseconds / 1000)
    return HttpResponse("ok")


async def block_event_loop(request, milliseconds, page):
    """Serve one request at a time, so that an ASGI worker has the capacity of a sync worker."""
    return sleep_in_thread(request, milliseconds=milliseconds, page=page)


def wait_for_pool(request, milliseconds, page):
    """The executor stands for a connection pool, which also serves its callers in order."""
    return _pool.submit(sleep_in_thread, request, milliseconds, page).result()


async def wait_for_service(request, milliseconds, page):
    async with _service_slots:
        await asyncio.sleep(milliseconds / 1000)
    return HttpResponse("ok")


def use_cpu(request, milliseconds, page):
    deadline = time.thread_time() + milliseconds / 1000
    while time.thread_time() < deadline:
        sum(range(5000))
    return HttpResponse("ok")


async def use_cpu_on_event_loop(request, milliseconds, page):
    return use_cpu(request, milliseconds, page)


@csrf_exempt
async def hold_long_poll(request, milliseconds, page):
    await asyncio.sleep(milliseconds / 1000)
    return HttpResponse("ok")


async def stream_slowly(request, milliseconds, page):
    async def generate_chunks():
        for _ in range(milliseconds // 500):
            yield b"."
            await asyncio.sleep(0.5)

    return StreamingHttpResponse(generate_chunks())


urlpatterns = [
    path("pool/<int:milliseconds>/<page>/", wait_for_pool),
    path("service/<int:milliseconds>/<page>/", wait_for_service),
    path("cpu/<int:milliseconds>/<page>/", use_cpu),
    path("async-cpu/<int:milliseconds>/<page>/", use_cpu_on_event_loop),
    path("poll/<int:milliseconds>/<page>/", hold_long_poll),
    path("stream/<int:milliseconds>/<page>/", stream_slowly),
    path("work/<int:milliseconds>/<page>/", sleep_in_thread),
    path("blocking/<int:milliseconds>/<page>/", block_event_loop),
    path("a/", return_ok),
    path("async/", return_ok_async),
    path("orders/<int:number>/", return_ok, name="order"),
    path("heavy/", compute_sum_of_squares),
]


def get_tenant_key(group, request):
    return request.META["HTTP_X_KEY"]


def _create_django_ratelimit_check():
    from django_ratelimit.core import is_ratelimited

    rate = (settings.BENCH_REQUESTS_PER_MINUTE, 60)
    return lambda request: not is_ratelimited(request, "g", key="ip", rate=rate, increment=True)


def _create_drf_throttle_check():
    from rest_framework.throttling import SimpleRateThrottle

    class PerIPThrottle(SimpleRateThrottle):
        rate = f"{settings.BENCH_REQUESTS_PER_MINUTE}/min"

        def get_cache_key(self, request, view):
            return self.get_ident(request)

    return lambda request: PerIPThrottle().allow_request(request, view=None)


def _create_limits_check():
    import limits

    rate = limits.RateLimitItemPerMinute(settings.BENCH_REQUESTS_PER_MINUTE)
    storage = limits.storage.storage_from_string(settings.BENCH_REDIS_URL or "memory://")
    limiter = limits.strategies.FixedWindowRateLimiter(storage)
    return lambda request: limiter.hit(rate, request.META["REMOTE_ADDR"])


# Each factory returns a function that counts a request and returns whether it is allowed.
_CHECK_FACTORIES = {
    "django-ratelimit": _create_django_ratelimit_check,
    "DRF throttle": _create_drf_throttle_check,
    "limits": _create_limits_check,
}


@sync_and_async_middleware
def create_peer_middleware(get_response):
    """Adapt a peer library that has no middleware. It sets no header and records nothing."""
    check_request = _CHECK_FACTORIES[settings.BENCH_PEER]()

    def limit_request(request):
        return get_response(request) if check_request(request) else HttpResponse(status=429)

    async def limit_request_async(request):
        if settings.BENCH_REDIS_URL:
            is_allowed = await sync_to_async(check_request)(request)
        else:
            is_allowed = check_request(request)
        return await get_response(request) if is_allowed else HttpResponse(status=429)

    return limit_request_async if iscoroutinefunction(get_response) else limit_request


@async_only_middleware
def create_async_limits_middleware(get_response):
    """The `limits` library with the async Redis driver that BENCH_DRIVER names."""
    import limits.aio.strategies

    rate = limits.RateLimitItemPerMinute(settings.BENCH_REQUESTS_PER_MINUTE)
    storage = limits.storage.storage_from_string(
        f"async+{settings.BENCH_REDIS_URL}", implementation=settings.BENCH_DRIVER
    )
    limiter = limits.aio.strategies.FixedWindowRateLimiter(storage)

    async def limit_request(request):
        is_allowed = await limiter.hit(rate, request.META["REMOTE_ADDR"])
        return await get_response(request) if is_allowed else HttpResponse(status=429)

    return limit_request


@dataclass(eq=False)
class StubUser:
    """An authenticated user that needs no query, so that loading the user is not timed."""

    pk: str
    is_authenticated = True


def create_stub_user_middleware(get_response):
    def set_user(request):
        request.user = StubUser(pk=request.META["HTTP_X_KEY"])
        return get_response(request)

    return set_user
