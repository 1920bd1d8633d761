"""A wsgi.py that makes a request before the server forks, as some do to warm their caches."""

from django.core.wsgi import get_wsgi_application
from django.test import RequestFactory

application = get_wsgi_application()
application(RequestFactory().get("/b/").environ, lambda *_: None)
