"""A URLconf with the third-party login package that the setting LOGIN_PACKAGE names."""

from django.conf import settings
from django.contrib import admin
from django.urls import include, path

from tests.site import views

urlpatterns = [path("a/", views.respond_ok)]
match settings.LOGIN_PACKAGE:
    case "allauth":
        from allauth.account.decorators import secure_admin_login

        admin.site.login = secure_admin_login(admin.site.login)
        urlpatterns.append(path("accounts/", include("allauth.urls")))
        if "allauth.headless" in settings.INSTALLED_APPS:
            urlpatterns.append(path("_allauth/", include("allauth.headless.urls")))
    case "two_factor":
        from two_factor.urls import urlpatterns as two_factor_urls

        urlpatterns.append(path("", include(two_factor_urls)))
    case "social_django":
        urlpatterns.append(path("", include("social_django.urls", namespace="social")))
    case "mozilla_django_oidc":
        urlpatterns.append(path("oidc/", include("mozilla_django_oidc.urls")))
    case "oauth2_provider":
        from oauth2_provider.contrib.rest_framework import OAuth2Authentication

        oauth_view = views.UsernameApi.as_view(authentication_classes=[OAuth2Authentication])
        urlpatterns.append(path("who/", oauth_view))
urlpatterns.append(path("admin/", admin.site.urls))
