"""An HTTP client that hides nothing: no redirects, no decoding, and a broken body is returned as far as it came."""

import http.client
import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes
    complete: bool

    @property
    def json(self):
        return json.loads(self.body)


@contextmanager
def opened(url, headers=None, method="GET"):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request(method, url.split(parts.netloc, 1)[1], headers=headers or {})
        with connection.getresponse() as response:
            yield response


def ask(url, headers=None, method="GET"):
    with opened(url, headers, method) as response:
        try:
            return Answer(response.status, response.headers, response.read(), complete=True)
        except http.client.IncompleteRead as error:
            return Answer(response.status, response.headers, error.partial, complete=False)


def location(url, headers=None):
    return urljoin(url, ask(url, headers).headers["Location"])


def span(start, stop):
    return {"Range": f"bytes={start}-{stop - 1}"}
