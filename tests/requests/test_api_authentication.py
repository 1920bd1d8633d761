"""An API view's authenticators run once, although a rule needs the user before the view."""

import pytest
from django.contrib.auth import get_user_model
from django.urls import path
from ninja import NinjaAPI
from ninja.security import HttpBearer
from rest_framework import authentication, exceptions, permissions, renderers, views
from rest_framework.response import Response

from ra_django import limits
from ra_django.http.request_body import MAX_BODY_BYTES
from ra_django.models import ClientOverride
from tests.harness.in_process import create_rate_limit

API_PATHS = ["/drf/", "/ninja/sync", "/ninja/async"]

presented_tokens = []


def redeem_token(token):
    """Return the user of a token such as "ann.1", or None if it was presented before."""
    is_reused = token in presented_tokens
    presented_tokens.append(token)
    username = token.partition(".")[0]
    return None if is_reused else get_user_model().objects.filter(username=username).first()


class OneTimeTokenAuthentication(authentication.BaseAuthentication):
    def authenticate(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (user := redeem_token(token)):
            raise exceptions.AuthenticationFailed
        request.scope_name = "read"
        return user, token

    def authenticate_header(self, request):
        return "Bearer"


class BodyLengthAuthentication(authentication.BaseAuthentication):
    """Stands for a signature of the body: the header must give the body's length."""

    def authenticate(self, request):
        if request.headers["Signed-Length"] != str(len(request.stream.read())):
            raise exceptions.AuthenticationFailed
        return get_user_model().objects.get(username="ann"), None


class DescribeAuthenticationApi(views.APIView):
    authentication_classes = (OneTimeTokenAuthentication,)
    permission_classes = (permissions.IsAuthenticated,)
    renderer_classes = (renderers.JSONRenderer,)

    def get(self, request):
        return Response(
            {
                "username": request.user.username,
                "token": request.auth,
                "authenticator": type(request.successful_authenticator).__name__,
                "scope_name": request.scope_name,
            }
        )

    def post(self, request):
        return Response(status=201)


class NinjaOneTimeToken(HttpBearer):
    def authenticate(self, request, token):
        return redeem_token(token)


ninja_api = NinjaAPI(auth=NinjaOneTimeToken(), urls_namespace="one-time-tokens")


@ninja_api.get("/sync")
def get_username(request):
    return {"username": request.auth.username}


@ninja_api.get("/async")
async def aget_username(request):
    return {"username": request.auth.username}


@ninja_api.get("/metered")
def consume_export_quota(request):
    return {"allowed": limits.take("Export", request).allowed}


urlpatterns = [
    path("drf/", DescribeAuthenticationApi.as_view()),
    path(
        "signed/",
        DescribeAuthenticationApi.as_view(authentication_classes=[BodyLengthAuthentication]),
    ),
    path("ninja/", ninja_api.urls),
]


def copy_cookie_to_authorization(get_response):
    def middleware(request):
        request.META["HTTP_AUTHORIZATION"] = f"Bearer {request.COOKIES['token']}"
        vars(request).pop("headers", None)
        return get_response(request)

    return middleware


def build_headers(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(autouse=True)
def _use_this_urlconf(settings, ann):
    settings.ROOT_URLCONF = __name__
    presented_tokens.clear()


@pytest.mark.parametrize("api_path", API_PATHS)
def test_one_time_token_works_while_another_user_is_blocked(
    send_request, django_user_model, api_path
):
    bob = django_user_model.objects.create_user("bob")
    ClientOverride.objects.create(client=f"user:{bob.pk}", action="block")
    assert send_request(api_path, headers=build_headers("ann.1")).json()["username"] == "ann"
    assert send_request(api_path, headers=build_headers("bob.1")).status_code == 403
    assert presented_tokens == ["ann.1", "bob.1"]


@pytest.mark.parametrize("api_path", API_PATHS)
def test_one_time_tokens_count_for_their_user(send_request, api_path):
    create_rate_limit("2/h", key="user")
    tokens = ["ann.1", "ann.2", "ann.3"]
    statuses = [
        send_request(api_path, headers=build_headers(token)).status_code for token in tokens
    ]
    assert statuses == [200, 200, 429]
    assert presented_tokens == tokens


@pytest.mark.parametrize("api_path", API_PATHS)
def test_invalid_token_is_checked_once_and_rejected(send_request, api_path):
    create_rate_limit("2/h", key="user")
    assert send_request(api_path, headers=build_headers("nobody.1")).status_code == 401
    assert presented_tokens == ["nobody.1"]


def test_drf_view_sees_what_its_authenticator_returned_and_set(send_request):
    create_rate_limit("2/h", key="user")
    assert send_request("/drf/", headers=build_headers("ann.1")).json() == {
        "username": "ann",
        "token": "ann.1",
        "authenticator": "OneTimeTokenAuthentication",
        "scope_name": "read",
    }


def test_python_api_reuses_authentication_of_ninja_operation(send_request):
    create_rate_limit("1/h", name="Export", key="code")
    assert send_request("/ninja/metered", headers=build_headers("ann.1")).json()["allowed"]
    assert not send_request("/ninja/metered", headers=build_headers("ann.2")).json()["allowed"]
    assert presented_tokens == ["ann.1", "ann.2"]


@pytest.mark.parametrize("api_path", API_PATHS)
def test_view_authenticates_again_if_later_middleware_changes_credentials(
    send_request, settings, api_path
):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.copy_cookie_to_authorization"]
    create_rate_limit("2/h", key="user")
    send_request.client.cookies["token"] = "ann.1"
    assert send_request(api_path).json()["username"] == "ann"


@pytest.mark.parametrize(
    ("signed_length", "expected_status"), [(MAX_BODY_BYTES + 1, 201), (0, 403)]
)
def test_signature_of_oversized_body_is_checked_against_real_body(
    send_request, signed_length, expected_status
):
    create_rate_limit("2/h", key="user")
    response = send_request(
        "/signed/",
        method="POST",
        headers={"Signed-Length": str(signed_length)},
        data=b"x" * (MAX_BODY_BYTES + 1),
    )
    assert response.status_code == expected_status
