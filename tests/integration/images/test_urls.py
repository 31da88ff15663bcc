"""Fetching a row's image. Every URL here leads to the test's own server."""

import socket

import pytest

from raylora.errors import RequestError
from raylora.images import sources
from raylora.images.sources import ImageSources
from tests.support.image_site import image_site, redirect

DATA = bytes(range(256))
NOWHERE = ImageSources(None, None)
LOOPBACK = ImageSources(None, ["127.0.0.1"])


@pytest.fixture
def site():
    with image_site(DATA) as site:
        yield site


def refusal(url, allowed=NOWHERE):
    with pytest.raises(RequestError) as refused:
        allowed.read(url)
    return str(refused.value)


def test_a_url_on_an_allowed_host_is_fetched_through_its_redirects(site):
    both = ImageSources(None, ["127.0.0.1", "LocalHost"])
    assert LOOPBACK.read(f"{site.url}/a.png") == LOOPBACK.read(redirect(site.url, "/b")) == DATA
    assert both.read(f"{site.alias.upper()}/c") == DATA
    assert both.read(redirect(site.url, f"{site.alias.upper()}/d")) == DATA
    assert LOOPBACK.read(f"{site.url}/é 1.png#top") == DATA
    asked = [path for path in site.asked if "location" not in path]
    assert asked == ["/a.png", "/b", "/c", "/d", "/%C3%A9%201.png"]


def test_a_signed_url_arrives_as_it_was_spelt(site):
    signed = "/o/a%2Fb%3A%7E.png?credential=a%2Fb%3A&signature=c%2B%7e%3D"
    assert LOOPBACK.read(site.url + signed) == LOOPBACK.read(redirect(site.url, signed)) == DATA
    assert site.asked[::2] == [signed, signed]


def test_a_host_that_is_not_allowed_is_never_asked(site):
    assert "host '127.0.0.1'; add that to allowed_media_domains" in refusal(f"{site.url}/a")
    for url in (
        f"{site.alias}/a",
        site.alias.replace("//", "//127.0.0.1:80@"),
        f"{site.alias}#@127.0.0.1/",
    ):
        assert "the host 'localhost'" in refusal(url, LOOPBACK)
    assert "the host 'localhost'" in refusal(site.alias, ImageSources(None, ["host", "local"]))
    assert site.asked == []


def test_no_redirect_leads_to_another_host_or_to_a_file(site, tmp_path):
    (file := tmp_path / "a.png").write_bytes(DATA)
    allowed = ImageSources(str(tmp_path), ["127.0.0.1"])
    hidden = f"{site.alias}/hidden"
    for to in (hidden, hidden.removeprefix("http:"), redirect(site.url, hidden)):
        assert "the host 'localhost'" in refusal(redirect(site.url, to), allowed)
    assert "no http(s) URL" in refusal(redirect(site.url, file.as_uri()), allowed)
    assert len(site.asked) == 5 and "/hidden" not in site.asked


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/a?status=404", "/a cannot be fetched: HTTP status 404"),
        ("/a?status=206", "HTTP status 206"),
        ("/a?content-length=999", "cut short"),
        ("/loop?", "redirects too often"),
        ("/a?content-type=audio/mpeg", "holds audio"),
        ("/a?content-type=video/mp4", "holds video"),
        # It never sends that much, so the header was enough.
        ("/stalled?content-length=1001", "larger than the limit"),
        ("/endless?", "larger than the limit"),
    ],
)
def test_a_failed_fetch_says_why_and_keeps_the_urls_secrets(site, monkeypatch, path, cause):
    monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", 1000)
    message = refusal(f"{site.url.replace('//', '//me:secret@')}{path}&token=secret", LOOPBACK)
    assert cause in message and "secret" not in message


def test_a_server_that_stalls_or_is_not_there_fails_the_fetch(site, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a"
        assert "no connection to 127.0.0.1" in refusal(url, LOOPBACK)
    for url in ("http://", "http://127.0.0.1:99999/a", "http://me:sec/ret@127.0.0.1/a"):
        message = refusal(url)
        assert "the URL is malformed" in message and "sec" not in message
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.05)
    assert "more than 0.05 seconds" in refusal(f"{site.url}/stalled", LOOPBACK)
