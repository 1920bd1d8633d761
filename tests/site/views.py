import asyncio
import time

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.core.exceptions import PermissionDenied
from django.db import OperationalError, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.template import RequestContext, Template
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_control
from django.views.decorators.csrf import csrf_exempt
from django_ratelimit.decorators import ratelimit
from ninja import NinjaAPI
from ninja.security import HttpBearer
from rest_framework import authentication, permissions, renderers, throttling, views
from rest_framework.authtoken.models import Token
from rest_framework.response import Response

service_slots = asyncio.Semaphore(2)


@csrf_exempt
def respond_ok(request, *args, **kwargs):
    return HttpResponse("view")


@csrf_exempt
def echo_body(request):
    is_form = "form" in request.content_type and request.method == "POST"
    return HttpResponse(request.POST.get("username", "") if is_form else request.body)


def respond_with_status(request, code):
    retry_after = request.GET.get("retry_after")
    headers = {} if retry_after is None else {"Retry-After": retry_after}
    return HttpResponse(status=code, headers=headers)


@csrf_exempt
def report_body_size(request):
    """Read the input stream instead of request.body, as json.load(request) does."""
    return HttpResponse(str(len(request.read())))


@csrf_exempt
def hold_connection(request, seconds):
    Group.objects.count()
    return respond_slowly(request, seconds)


@transaction.atomic
def read_then_write(request):
    Group.objects.count()
    time.sleep(0.02)
    Group.objects.create(name=str(time.time_ns()))
    return HttpResponse("view")


@csrf_exempt
def respond_slowly(request, seconds):
    """Return the start and end timestamps, from which a test can compute concurrency."""
    started_at = time.time()
    time.sleep(float(seconds))
    return HttpResponse(f"{started_at} {time.time()}", status=request.GET.get("status"))


def stream_slowly(request, seconds):
    chunk_count = round(float(seconds) * 10)

    def generate_chunks():
        for _ in range(chunk_count):
            yield b"."
            time.sleep(0.1)

    async def generate_chunks_async():
        for _ in range(chunk_count):
            yield b"."
            await asyncio.sleep(0.1)

    is_asgi = hasattr(request, "scope")
    return StreamingHttpResponse(generate_chunks_async() if is_asgi else generate_chunks())


async def wait_for_service(request, seconds):
    async with service_slots:
        await asyncio.sleep(float(seconds))
    return HttpResponse("view")


def use_cpu(request, seconds):
    deadline = time.thread_time() + float(seconds)
    while time.thread_time() < deadline:
        sum(range(5000))
    return HttpResponse("view")


async def block_event_loop(request, seconds):
    return respond_slowly(request, seconds)


def stream_then_fail(request, chunk_count):
    def generate_chunks():
        yield b""
        yield from [b"."] * chunk_count
        raise RuntimeError("a real fault")

    async def generate_chunks_async():
        for chunk in generate_chunks():
            yield chunk

    is_asgi = hasattr(request, "scope")
    return StreamingHttpResponse(generate_chunks_async() if is_asgi else generate_chunks())


@csrf_exempt
def fail_to_connect(request):
    raise OperationalError("connection failed: FATAL:  sorry, too many clients already")


def raise_error(request):
    raise RuntimeError("a real fault")


def deny_permission(request):
    raise PermissionDenied


def stream_chunks(request):
    return StreamingHttpResponse(iter([b"one", b"two"]))


@cache_control(public=True, max_age=60)
def respond_cacheable(request):
    return HttpResponse("view")


def render_notice(request):
    template = Template("{% load ra_django %}{% maintenance_notice %}")
    return HttpResponse(template.render(RequestContext(request)))


def build_custom_refusal(request, exception):
    return HttpResponse("the project's own", status=429)


@ratelimit(key="ip", rate="2/m")
def respond_with_blocking_limit(request):
    return HttpResponse("view")


@ratelimit(key="ip", rate="1/m", block=False)
def respond_with_nonblocking_limit(request):
    return HttpResponse(str(request.limited))


@ratelimit(key="ip", rate="2/10s")
@ratelimit(key="ip", rate="2/h")
def respond_with_two_limits(request):
    return HttpResponse("view")


class RateLimitedView(View):
    @method_decorator(ratelimit(key="ip", rate="2/m"))
    def get(self, request):
        return HttpResponse("view")


@method_decorator(ratelimit(key="ip", rate="2/5s"), name="dispatch")
class ThreeLimitsView(View):
    @method_decorator(ratelimit(key="ip", rate="2/10s"))
    @method_decorator(ratelimit(key="ip", rate="2/h"))
    def get(self, request):
        return HttpResponse("view")


class PublicApi(views.APIView):
    authentication_classes = ()
    renderer_classes = (renderers.JSONRenderer,)

    def get(self, request, **kwargs):
        return Response({"ok": True})


class RateLimitedApi(PublicApi):
    @method_decorator(ratelimit(key="ip", rate="2/m"))
    def get(self, request):
        return super().get(request)


class TokenApi(PublicApi):
    authentication_classes = (authentication.TokenAuthentication,)
    permission_classes = (permissions.IsAuthenticated,)

    def post(self, request):
        return Response(request.data)


class PricedApi(TokenApi):
    def get(self, request, endpoint):
        return Response(status=500 if endpoint == "broken" else 200)


class UsernameApi(PublicApi):
    authentication_classes = (
        authentication.SessionAuthentication,
        authentication.TokenAuthentication,
    )

    def get(self, request, **kwargs):
        return Response(request.user.get_username())

    post = get


class RouteAuthentication(authentication.BaseAuthentication):
    """Authenticates the user whose name is in the URL, so it needs the resolved route."""

    def authenticate(self, request):
        name = request.parser_context["kwargs"]["name"]
        assert request.resolver_match.kwargs == request.parser_context["view"].kwargs
        return get_user_model().objects.get(username=name), None


class TwoPerMinuteThrottle(throttling.AnonRateThrottle):
    rate = "2/min"


class ThrottledApi(PublicApi):
    throttle_classes = (TwoPerMinuteThrottle,)


class NinjaTokenAuth(HttpBearer):
    def authenticate(self, request, token):
        stored_token = Token.objects.filter(key=token).first()
        return stored_token and stored_token.user


ninja_api = NinjaAPI(auth=NinjaTokenAuth())


@ninja_api.get("/me")
def get_username(request):
    return {"name": request.auth.username}
