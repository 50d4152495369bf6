import pytest

from fetchsafe.formats.standins import identify, lfs_pointer
from tests.formats.specimens import PAGE, POINTER, framed


@pytest.mark.parametrize(
    "pointer",
    [
        POINTER,
        POINTER.replace(b"\n", b"\r\n"),
        POINTER.replace(b"git-lfs.github", b"hawser.github"),
        POINTER.replace(b"oid", b"ext-0-x sha256:" + b"0" * 64 + b"\noid"),
    ],
)
def test_a_pointer_gives_its_digest_and_size(pointer):
    assert lfs_pointer(pointer) == ("ab" * 32, 123456)


@pytest.mark.parametrize("text", [POINTER[:60], b"See: " + POINTER, POINTER + b"prose " * 200], ids=range(3))
def test_text_about_pointers_is_no_pointer(text):
    assert lfs_pointer(text) is None


@pytest.mark.parametrize(
    ("body", "kind", "detail"),
    [
        (b"", "empty", "an empty file"),
        (PAGE, "web-page", 'a web page titled "Sign in & continue"'),
        (b"\xef\xbb\xbf\n <?xml version='1.0'?><!-- x --><HTML>", "web-page", "a web page"),
        (
            b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>",
            "error-body",
            "an error message: AccessDenied",
        ),
        (b'{"error": {"message": "Slow\\ndown"}}', "error-body", "an error message: Slow down"),
        (b"Invalid username or password.", "error-body", "an error message: Invalid username or password."),
        (b'{"error": "bad hf_abcdefghijkl"}', "error-body", "an error message: bad ..."),
        (b"Found. Redirecting to /f?Signature=abc", "error-body", "an error message: Found. Redirecting to /f?..."),
    ],
)
def test_stand_ins_are_described(body, kind, detail):
    for size in (len(body), None):
        problem = identify(body, size)
        assert (problem.kind, problem.detail) == (kind, detail)


@pytest.mark.parametrize(
    "head",
    [framed(b"{}".ljust(ord("<"))), framed(b"{}".ljust(ord("{"))), b"<svg/>", b'{"error": "x", "layers": 2}', b"Hello"],
)
def test_real_content_is_no_stand_in(head):
    assert identify(head, len(head)) is None


def test_the_start_of_a_longer_file_is_no_error_message():
    assert identify(b"Not found", 10_000) is None


def test_a_title_is_short_and_harmless():
    problem = identify(b"<html><title>\x1b[2J" + b"x" * 3000, None)
    assert len(problem.detail) < 120
    assert problem.detail.isprintable()
