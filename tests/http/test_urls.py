"""A URL that is taken as it is has the parts that httpx would give it."""

import httpx
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.http.urls import Url

# httpx would tidy a segment of dots away, which a signed URL must not have done to it.
SEGMENTS = st.text("aZ9_.~!$&'()*+,;=:@?%- #[é", max_size=6).filter(lambda text: not text.startswith("."))


@given(
    st.sampled_from(["http", "https", "HTTPS"]),
    st.sampled_from(["hub.example", "Hub.Example", "127.0.0.1", "[::1]", "user:secret@host", "bücher.example"]),
    st.sampled_from(["", ":80", ":443", ":8080", ":0443"]),
    st.lists(SEGMENTS, min_size=1, max_size=3),
)
def test_a_urls_parts_are_those_that_httpx_finds(scheme, host, port, segments):
    text = f"{scheme}://{host}{port}/{'/'.join(segments)}"
    ours, theirs = Url(text), httpx.URL(text)
    assert (ours.scheme, ours.netloc, ours.path) == (theirs.scheme, theirs.netloc.decode(), theirs.path)
    assert "secret" not in str(ours)
