"""Connects the app's signal receivers, log filters and system checks, once models are loaded."""

import logging

from django.apps import AppConfig
from django.apps import apps as global_apps
from django.apps.registry import Apps
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.core.signals import got_request_exception, setting_changed
from django.db import router
from django.db.backends.signals import connection_created
from django.db.models import Model
from django.db.models.signals import post_delete, post_migrate, post_save, pre_save

from ra_django import auth, checks, compat, conf, signals  # noqa: F401 - `checks` registers itself
from ra_django.contrib.ratelimit import install_exception_class
from ra_django.http.queueing.database_errors import mark_refused_connection
from ra_django.models import Checkpoint, ClientOverride, MaintenanceWindow, OverloadGuard, RateLimit
from ra_django.models.fixtures import prepare_fixture_instance
from ra_django.models.managers import bulk_changed
from ra_django.persistence.sqlite_locking import track_connection
lazy from ra_django.runtime.factory import get_runtime


def connect_receivers(app_config: AppConfig) -> None:
    install_exception_class()
    logging.getLogger("django.request").addFilter(compat.filter_refusal_records)
    logging.getLogger("django.dispatch").addFilter(signals.filter_receiver_errors)
    user_login_failed.connect(auth.count_failed_login)
    user_logged_in.connect(auth.correct_session_backend)
    setting_changed.connect(conf.clear_settings_caches)
    got_request_exception.connect(mark_refused_connection)
    connection_created.connect(track_connection)
    post_migrate.connect(_create_checkpoint, sender=app_config)
    for model in (MaintenanceWindow, RateLimit, OverloadGuard, ClientOverride):
        pre_save.connect(prepare_fixture_instance, sender=model)
        for signal in (post_save, post_delete, bulk_changed):
            signal.connect(_publish_rule_change, sender=model)


def _publish_rule_change(sender: type[Model], using: str, **kwargs: object) -> None:
    if sender is MaintenanceWindow:
        Checkpoint.advance_revision(using)
    get_runtime().rule_source.publish_on_commit(using)


def _create_checkpoint(using: str, apps: Apps = global_apps, **kwargs: object) -> None:
    # Not in a migration, because `flush` empties the table and then sends `post_migrate`.
    try:
        model = apps.get_model("ra_django", "Checkpoint")
    except LookupError:
        return  # the app was migrated to zero
    if router.allow_migrate_model(using, model):
        model.objects.using(using).get_or_create(pk=1)
