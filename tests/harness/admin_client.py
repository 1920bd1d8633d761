"""An HTTP client for the admin of a running site."""

import requests

DASHBOARD_PATH = "/admin/ra_django/throttledrequest/"
OPERATOR_USERNAME = "operator"
OPERATOR_PASSWORD = "secret"


class AdminClient:
    """As a context manager, it is logged in as the operator."""

    def __init__(self, server):
        self._base_url = server.url
        self._session = requests.Session()

    def __enter__(self):
        self.get("/admin/login/")
        credentials = {"username": OPERATOR_USERNAME, "password": OPERATOR_PASSWORD}
        self._submit_form("/admin/login/", credentials)
        return self

    def __exit__(self, *_):
        self._session.close()

    def get(self, path):
        return self._session.get(self._base_url + path)

    def post(self, path, fields, *, allow_redirects=True):
        fields = fields | {"csrfmiddlewaretoken": self._session.cookies["csrftoken"]}
        return self._session.post(self._base_url + path, fields, allow_redirects=allow_redirects)

    def add_rule(self, model_name, **fields):
        path = f"/admin/ra_django/{model_name}/add/"
        self.get(path).raise_for_status()
        self._submit_form(path, {"enabled": "on", **fields})

    def _submit_form(self, path, fields):
        response = self.post(path, fields, allow_redirects=False)
        assert response.status_code == 302, response.text
