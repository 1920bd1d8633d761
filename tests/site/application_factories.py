"""What gunicorn and uvicorn call. A NewProject gets a copy of this file."""

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

__all__ = ["get_asgi_application", "get_wsgi_application"]
