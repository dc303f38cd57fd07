import http.client
from urllib.parse import urlsplit

from reshard import InputError, PeerError
from reshard._rendezvous.sockets import http_connection


class HttpClient:
    """Requests to one engine's server. None is ever repeated, redirected or sent by proxy, since a handle to shared
    memory opens only once, and a key is for this server alone."""

    def __init__(self, engine: str, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        # The URL is not quoted, as it may hold a secret.
        if not is_valid or "@" in parts.netloc or parts.query:
            raise InputError("the server's URL should be like http://host:8000, with no user, password or query")
        self._engine, self._secure = engine, parts.scheme == "https"
        self.host, self.port = str(parts.hostname), parts.port or (443 if self._secure else 80)
        self.prefix = parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}{self.prefix}"

    def __str__(self) -> str:
        return f"{self._engine} at {self.url}"

    def request(
        self, verb: str, route: str, timeout: float, body: str | None = None, key: str | None = None
    ) -> tuple[int, str]:
        """Returns the status and the text of the answer. `body` is JSON."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        connection = http_connection(self.host, self.port, timeout, secure=self._secure)
        try:
            connection.request(verb, f"{self.prefix}/{route}", body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            cause = str(error) if isinstance(error, OSError) else type(error).__name__  # That may quote the key.
            raise PeerError(f"{self} did not answer /{route.partition('?')[0]}: {cause}") from None
        finally:
            connection.close()
