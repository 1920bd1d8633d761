"""One endpoint for each way in which a site can check a password."""

import json
import time

from django.conf import settings
from django.contrib.auth import aauthenticate, authenticate
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.views import LoginView
from django.http import HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from ninja import NinjaAPI
from ninja.security import HttpBasicAuth
from rest_framework.authentication import BasicAuthentication
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.permissions import IsAuthenticated

from tests.site.views import UsernameApi


class SlowBackend(ModelBackend):
    """Takes as long as a real hasher. Each check appends one byte to PASSWORD_CHECK_LOG."""

    def authenticate(self, request, **credentials):
        with open(settings.PASSWORD_CHECK_LOG, "a") as log_file:
            log_file.write(".")
        time.sleep(0.05)
        return super().authenticate(request, **credentials)


def _build_login_response(user):
    return HttpResponse(user.get_username()) if user else HttpResponse(status=401)


@csrf_exempt
def authenticate_without_request(request):
    return _build_login_response(authenticate(**json.loads(request.body)))


@csrf_exempt
async def authenticate_async(request):
    return _build_login_response(await aauthenticate(request, **json.loads(request.body)))


@csrf_exempt
def authenticate_batch(request):
    """Like a GraphQL endpoint: many attempts in one request, and always status 200."""

    def is_accepted(credentials):
        try:
            return bool(authenticate(request, **credentials))
        except Exception:
            return False

    results = [is_accepted(credentials) for credentials in json.loads(request.body)]
    return JsonResponse(results, safe=False)


@csrf_exempt
def obtain_jwt(request):
    from rest_framework_simplejwt.views import token_obtain_pair

    return token_obtain_pair(request)


class BasicUsernameApi(UsernameApi):
    authentication_classes = (BasicAuthentication,)
    permission_classes = (IsAuthenticated,)


class NinjaBasicAuth(HttpBasicAuth):
    def authenticate(self, request, username, password):
        return authenticate(request, username=username, password=password)


ninja_api = NinjaAPI(auth=NinjaBasicAuth(), urls_namespace="basic")


@ninja_api.post("/me")
def get_username(request):
    return request.auth.username


urlpatterns = [
    path("form/", LoginView.as_view(template_name="admin/login.html")),
    path("token/", obtain_auth_token),
    path("jwt/", obtain_jwt),
    path("basic/", BasicUsernameApi.as_view()),
    path("ninja/", ninja_api.urls),
    path("bare/", authenticate_without_request),
    path("async/", authenticate_async),
    path("batch/", authenticate_batch),
]
