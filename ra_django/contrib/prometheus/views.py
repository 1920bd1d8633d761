from django.http import HttpRequest, HttpResponse
from prometheus_client.exposition import choose_encoder

from ra_django.contrib.prometheus.collector import COLLECTOR
from ra_django.http.exempt_paths import ExemptPathKind, exempt_view


@exempt_view(ExemptPathKind.STATUS)
def metrics(request: HttpRequest) -> HttpResponse:
    """Serve only ra_django's metrics. Every worker on a host reports the same values."""
    encode_metrics, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode_metrics(COLLECTOR), content_type=content_type)
