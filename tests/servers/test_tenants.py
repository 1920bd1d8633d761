"""A site with a PostgreSQL schema for each tenant, through django-tenants."""

import json
import shutil

from tests.harness.services import Postgres
from tests.harness.sites import ROOT, Site
from tests.site.settings import MIDDLEWARE

TENANT_APPS = [
    "django.contrib.contenttypes",
    "django.contrib.auth",
    "django.contrib.admin",
    "django.contrib.sessions",
    "rest_framework.authtoken",
]
SHARED_APPS = ["django_tenants", "tenants", *TENANT_APPS, "django.contrib.messages", "ra_django"]
# Each schema's superuser has the same primary key.
REQUEST_AS_EACH_SUPERUSER = """
import json
from django.contrib.auth.models import User
from django.test import Client
from django_tenants.utils import schema_context
from tenants.models import Domain, Tenant
results = {}
for schema_name in ("public", "one", "two"):
    with schema_context("public"):
        tenant = Tenant(schema_name=schema_name)
        tenant.save(verbosity=0)
        Domain.objects.create(domain=schema_name, tenant=tenant)
    client = Client(HTTP_HOST=schema_name)
    with schema_context(schema_name):
        client.force_login(User.objects.create_superuser("ann"))
    results[schema_name] = {
        "limited_statuses": [client.get("/a/").status_code for _ in range(2)],
        "dashboard_status": client.get("/admin/ra_django/throttledrequest/").status_code,
        "form_status": client.get("/admin/ra_django/ratelimit/add/").status_code,
        "is_in_admin_index": "ra_django" in client.get("/admin/").text,
    }
print(json.dumps(results))
"""


def test_tenant_users_are_counted_separately_and_only_the_public_schema_has_the_admin(
    tmp_path, start_server
):
    shutil.copytree(ROOT / "tests/site/tenants", tmp_path / "tenants")
    postgres = start_server(Postgres())
    site = Site(
        tmp_path,
        postgres.database_settings | {"ENGINE": "django_tenants.postgresql_backend"},
        AUTH_USER_MODEL="auth.User",
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        INSTALLED_APPS=SHARED_APPS,
        MIDDLEWARE=["django_tenants.middleware.main.TenantMainMiddleware", *MIDDLEWARE],
        SHARED_APPS=SHARED_APPS,
        TENANT_APPS=TENANT_APPS,
        TENANT_DOMAIN_MODEL="tenants.Domain",
        TENANT_MODEL="tenants.Tenant",
    ).with_code(tmp_path)
    site.run_command("makemigrations", "tenants")
    site.migrate().create_rate_limit("1/h", key="user", paths="/a/")

    results = json.loads(site.run_python(REQUEST_AS_EACH_SUPERUSER))

    assert results["public"] == {
        "limited_statuses": [200, 429],
        "dashboard_status": 200,
        "form_status": 200,
        "is_in_admin_index": True,
    }
    for schema_name in ("one", "two"):
        assert results[schema_name] == {
            "limited_statuses": [200, 429],
            "dashboard_status": 403,
            "form_status": 403,
            "is_in_admin_index": False,
        }
    site.settings["TENANT_APPS"] = [*TENANT_APPS, "ra_django"]
    assert "ra_django.E008" in site.run_command("check", check=False).stderr
