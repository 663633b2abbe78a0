"""Settings of the HTTP server."""

from .section import Section


class Auth(Section):
    pass
