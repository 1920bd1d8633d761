"""Tells an operator how the queue time is measured on the server that they are using."""

from django.http import HttpRequest
from django.utils.translation import gettext, gettext_lazy

from ra_django.http.queueing.estimator import QueueMeasure, list_queue_measures

_DESCRIPTIONS = {
    QueueMeasure.BACKLOG: gettext_lazy("the number and latency of the requests in progress"),
    QueueMeasure.SOCKET: gettext_lazy("the time that connections wait at the socket"),
    QueueMeasure.HEADER: gettext_lazy("your proxy's X-Request-Start header"),
}


def describe_queue_measures(request: HttpRequest) -> str:
    """Return a sentence, or nothing if the server offers no measure."""
    descriptions = [str(_DESCRIPTIONS[measure]) for measure in list_queue_measures(request)]
    if not descriptions:
        return ""
    template = gettext("On this server, the queue time comes from: %(measures)s.")
    return template % {"measures": "; ".join(descriptions)}
