"""Metrics for Prometheus. Add this package to INSTALLED_APPS, and mount `views.metrics`."""
