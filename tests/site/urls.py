from importlib.util import find_spec

from django.contrib import admin
from django.urls import include, path, re_path
from rest_framework.urlpatterns import format_suffix_patterns

from ra_django.admin import register
from tests.site import views

second_admin_site = admin.AdminSite(name="office")
register(second_admin_site)

PLAIN_ROUTES = ["", "a/", "b/", "login/", "healthz", "api/x/"]
api_urlpatterns = [path("orders/<int:id>/", views.respond_ok, name="order")]
route_authenticated_view = views.UsernameApi.as_view(
    authentication_classes=[views.RouteAuthentication]
)

urlpatterns = [
    *(path(route, views.respond_ok) for route in PLAIN_ROUTES),
    path("favicon.ico", views.respond_with_status, {"code": 204}),
    path("api/", include((api_urlpatterns, "api"))),
    path("orders/<int:id>/", views.respond_ok),
    path("reset/<token>/", views.respond_ok),
    re_path(r"loose/", views.respond_ok),
    *format_suffix_patterns([path("things/", views.PublicApi.as_view())]),
    path("status/<int:code>/", views.respond_with_status),
    path("echo/", views.echo_body),
    path("crash/", views.raise_error),
    path("forbidden/", views.deny_permission),
    path("stream/", views.stream_chunks),
    path("shared/", views.respond_cacheable),
    path("notice/", views.render_notice),
    path("decorated/", views.respond_with_blocking_limit),
    path("annotated/", views.respond_with_nonblocking_limit),
    path("stacked/", views.respond_with_two_limits),
    path("class/", views.RateLimitedView.as_view()),
    path("stacked-class/", views.ThreeLimitsView.as_view()),
    path("drf/decorated/", views.RateLimitedApi.as_view()),
    path("drf/token/", views.TokenApi.as_view()),
    path("drf/priced/<endpoint>/", views.PricedApi.as_view()),
    path("slow/<seconds>/", views.respond_slowly),
    path("slow/<seconds>/stream/", views.stream_slowly),
    path("hold-connection/<seconds>/", views.hold_connection),
    path("service/<seconds>/", views.wait_for_service),
    path("cpu/<seconds>/", views.use_cpu),
    path("block/<seconds>/", views.block_event_loop),
    path("broken-stream/<int:chunk_count>/", views.stream_then_fail),
    path("database-full/", views.fail_to_connect),
    path("size/", views.report_body_size),
    path("write/", views.read_then_write),
    path("drf/who/", views.UsernameApi.as_view()),
    path("drf/as/<name>/", route_authenticated_view),
    path("drf/throttled/", views.ThrottledApi.as_view()),
    path("sign-in/", include("tests.site.login_views")),
    path("ninja/", views.ninja_api.urls),
    path("admin/", admin.site.urls),
    path("back-office/", second_admin_site.urls),
]
if find_spec("ra_django.views"):  # version 1, which the upgrade test runs, has no views
    from ra_django.contrib.prometheus.views import metrics
    from ra_django.views import quota, status

    urlpatterns += [path("api/quota/", quota), path("api/status/", status), path("stats", metrics)]
