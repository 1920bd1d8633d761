from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.urls import path
from django.views.generic import TemplateView

from project import views
from ra_django.views import quota, status

urlpatterns = [
    path("", TemplateView.as_view(template_name="demo/home.html")),
    path("login/", LoginView.as_view(template_name="demo/login.html")),
    path("api/search/", views.return_ok),
    path("api/orders/<int:number>/", views.return_ok),
    path("api/paid/read/", views.return_ok),
    path("api/paid/export/", views.return_ok),
    path("api/quota/", quota),
    path("api/status/", status),
    path("shop/browse/", views.simulate_shop_work),
    path("shop/checkout/", views.simulate_shop_work),
    path("reports/", views.return_ok),
    path("export/", views.return_ok),
    path("decorated/", views.return_ok_with_ratelimit),
    path("flaky/", views.fail_twice_then_succeed),
    path("healthz", views.return_ok),
    path("admin/", admin.site.urls),
]
