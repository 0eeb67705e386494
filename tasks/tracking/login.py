"""MLflow's own check of a password, with a way to log in by a link. MLflow's server imports this."""

from urllib.parse import quote

from flask import Response, request
from mlflow.server.auth import authenticate_request_basic_auth
from werkzeug.datastructures import Authorization


def authenticate() -> Authorization | Response:
    """A link with the password and `?then=PAGE` logs the browser in, and sends it on to that page without them.

    A page whose address holds a password may not call `fetch`, and a redirect would keep the password in it.
    """
    found = authenticate_request_basic_auth()
    if isinstance(found, Authorization) and request.path == "/" and "then" in request.args:
        page = quote(request.args["then"], safe="/?=&%[],")
        return Response("Logged in.", headers={"Refresh": f"0; url={request.host_url}#{page}"})
    return found
