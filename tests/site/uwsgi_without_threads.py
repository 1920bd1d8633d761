"""A uWSGI application that reports threads as disabled, as releases before 2.0.27 do by default.

Later releases have no option that disables them.
"""

import uwsgi
from django.core.wsgi import get_wsgi_application

uwsgi.has_threads = 0
application = get_wsgi_application()
