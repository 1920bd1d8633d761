from django.apps import AppConfig
from prometheus_client import REGISTRY

from ra_django.signals import decisions_counted


class PrometheusConfig(AppConfig):
    name = "ra_django.contrib.prometheus"
    label = "ra_django_prometheus"

    def ready(self) -> None:
        # It imports models, which is possible only now.
        from ra_django.contrib.prometheus import collector  # noqa: PLC0415

        decisions_counted.connect(collector.add_decision_counts)
        REGISTRY.register(collector.COLLECTOR)
        collector.extend_multiprocess_collector()
