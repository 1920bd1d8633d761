"""URLs of the admin pages, and functions that use them as a browser does."""

from datetime import date, time

from django.forms import MultiWidget

APP_URL = "/back-office/ra_django/"
DASHBOARD_URL = APP_URL + "throttledrequest/"
LIMITS_URL = APP_URL + "ratelimit/"
OVERRIDES_URL = APP_URL + "clientoverride/"
WINDOWS_URL = APP_URL + "maintenancewindow/"
# The same dashboard on Django's default AdminSite.
DEFAULT_SITE_DASHBOARD_URL = "/admin/ra_django/throttledrequest/"

# The minimum form data for an enabled window. It covers the whole site and starts immediately.
WINDOW_FORM_DATA = {"name": "w", "enabled": "on", "spread": 60}


def get_change_url(rule):
    return f"{APP_URL}{rule._meta.model_name}/{rule.pk}/change/"


def get_form(response):
    return response.context["adminform"].form


def get_initial_form_data(client, url):
    """Load the form at `url` and return the data that a browser would submit for it unedited."""
    form_data = {}
    for field in get_form(client.get(url)):
        value = field.value()
        widget = field.field.widget
        if isinstance(widget, MultiWidget):
            for index, component in enumerate(widget.decompress(value)):
                form_data[f"{field.name}_{index}"] = _format_date_or_time(component)
        elif value is not None and value is not False:
            form_data[field.name] = value
    return form_data


def _format_date_or_time(value):
    match value:
        case date():
            return value.isoformat()
        case time():
            return value.isoformat(timespec="seconds")
        case _:
            return ""


def post_and_get_messages(client, url, form_data):
    """Submit `form_data`, follow redirects, and return the flash messages as one string."""
    response = client.post(url, form_data, follow=True)
    return " ".join(str(message) for message in response.context["messages"])


def run_action(client, action, /, *, from_page=None, **form_data):
    """Submit an action button and return the flash messages.

    The button is on the dashboard, or on `from_page`, a response from the client page.
    """
    return_query = from_page.context["return_query"] if from_page else ""
    return post_and_get_messages(client, f"{DASHBOARD_URL}do/{action}/{return_query}", form_data)
