"""Talks to a server through the OpenAI API that both engines and their forks have."""

import contextlib
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

# A prompt of a million tokens takes minutes.
_SECONDS_TO_LOOK, _SECONDS_TO_ANSWER = 30, 1800
_QUOTED_BYTES = 400
# A proxy's delays would be timed as the server's.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """Says what went wrong in its first line. Any further lines quote the server."""

    # The HTTP status, if the server answered with one.
    status: int | None = None


class Reply(NamedTuple):
    """A streamed completion, with the seconds from the request to its first and last token."""

    prompt_tokens: int
    output_tokens: int
    first: float
    last: float


class Client:
    """A connection's address and key. Any failure of a request is a ServerError."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self._key = url, key

    def text(self, path: str) -> str:
        with self._open(path, None) as response:
            return response.read().decode(errors="replace")

    def ask(self, path: str, body: Any = None) -> Any:
        with self._open(path, body) as response:
            return json.load(response)

    def model(self) -> tuple[str, int]:
        """Return the served model's name and its longest context, which is 0 if it has none."""
        with understood("/v1/models"):
            served = self.ask("/v1/models")["data"][0]
            return str(served["id"]), int(served.get("max_model_len") or 0)

    def stream(self, body: dict[str, Any]) -> Reply:
        """Run a completion, and time its tokens as they arrive."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        began, arrivals, usage = time.perf_counter(), [], None
        with self._open("/v1/completions", body) as response:
            for line in response:
                data = line.removeprefix(b"data:").strip()
                if not (line.startswith(b"data:") and data.startswith(b"{")):
                    continue
                if "error" in (event := json.loads(data)):
                    raise ServerError(f"The server failed during a request\n{event['error']}")
                if event.get("choices"):
                    arrivals.append(time.perf_counter() - began)
                usage = event.get("usage") or usage
            if not (arrivals and usage):
                raise ServerError("The server's answer ended before its count of tokens")
            counts = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        return Reply(*counts, arrivals[0], arrivals[-1])

    @contextlib.contextmanager
    def _open(self, path: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        seconds = _SECONDS_TO_LOOK if body is None else _SECONDS_TO_ANSWER
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        if self._key:  # A redirect could lead to another host.
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with _opener.open(request, timeout=seconds) as response, understood(path):
                yield response
        except urllib.error.HTTPError as error:
            said = error.read(_QUOTED_BYTES).decode(errors="replace")
            failure = ServerError(f"The server answered {path} with status {error.code}\n{said}")
            failure.status = error.code
            raise failure from error
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"The server did not answer {path}\n{error}") from error


@contextlib.contextmanager
def understood(path: str) -> Iterator[None]:
    """Raise ServerError if the code inside finds that an answer lacks the API's form."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        what = f"The server's answer to {path} is not what the OpenAI API gives"
        raise ServerError(f"{what}\n{error!r}") from error
