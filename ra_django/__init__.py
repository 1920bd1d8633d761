"""Maintenance windows and rate limits for Django, with a Retry-After that is true."""

# Lazy, so that importing `ra_django.client` does not load Django.
lazy from ra_django.http.headers import set_retry_after

__all__ = ["set_retry_after"]
