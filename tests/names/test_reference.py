import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.names.reference import (
    Reference,
    check_revision,
    is_repo_id,
    normal_repo_type,
    parse_reference,
    repo_in_url,
)
from tests.support import witness

HUB = "https://huggingface.co"
MODEL = RepoId("org/name")
DATASET = RepoId("org/name", "dataset")


@pytest.mark.parametrize(
    "text",
    [
        "org/name",
        " org/name/ \n",
        "org / name",
        "\ufeff“org/\u200bname”\u00a0",
        "models/org/name",
        "hf://org/name",
        "hf://models/org/name/",
        "<https://huggingface.co/org/name?library=transformers#usage>",
        "HTTP://WWW.HuggingFace.co:443/org/name/",
        "hf.co/org/name",
        "https://huggingface.co/org/name.git",
        "https://huggingface.co/org/name/discussions",
        "https://huggingface.co/api/models/org/name",
        "git@hf.co:org/name.git",
        "ssh://git@hf.co/org/name",
        "https://me:secret@huggingface.co/org/name",
        "me:secret@huggingface.co/org/name",
    ],
)
def test_every_spelling_of_a_repo_parses_to_the_same_id(text):
    assert parse_reference(text, HUB) == Reference(MODEL)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", Reference(RepoId("gpt2"))),
        ("my.org/v1.5", Reference(RepoId("my.org/v1.5"))),
        ("datasets/org/name", Reference(DATASET)),
        ("datasets/squad", Reference(RepoId("squad", "dataset"))),
        ("org/name:q4_k_m", Reference(MODEL, quant="q4_k_m")),
        ("hf.co/org/name:UD-Q4_K_XL", Reference(MODEL, quant="UD-Q4_K_XL")),
        ("org/name@refs/pr/2:Q8_0", Reference(MODEL, "refs/pr/2", quant="Q8_0")),
        ("gpt2@v1.0", Reference(RepoId("gpt2"), "v1.0")),
        ("hf://datasets/org/name@refs/convert/parquet/a/b", Reference(DATASET, "refs/convert/parquet", "a/b")),
        ("hf://org/name@my%2Fbranch/a b", Reference(MODEL, "my/branch", "a b")),
        ("hf://org/name/icon@2x.png", Reference(MODEL, None, "icon@2x.png")),
        (f"{HUB}/org/name/tree/v1/vae/", Reference(MODEL, "v1", "vae")),
        (f"{HUB}/org/name/resolve/main/a%20b%23.bin?download=true", Reference(MODEL, "main", "a b#.bin")),
        (f"{HUB}/org/name/blob/refs%2Fpr%2F3/a.py#L4", Reference(MODEL, "refs/pr/3", "a.py")),
        (f"{HUB}/org/name/raw/refs/pr/3/a@b:c", Reference(MODEL, "refs/pr/3", "a@b:c")),
        (f"{HUB}/org/name/commit/{'a' * 40}", Reference(MODEL, "a" * 40)),
        (f"{HUB}/gpt2/blob/main/config.json", Reference(RepoId("gpt2"), "main", "config.json")),
        (f"{HUB}/org/tree/tree/main", Reference(RepoId("org/tree"), "main")),
        (f"{HUB}/datasets/org/name/viewer/default/train", Reference(DATASET)),
        (f"{HUB}/spaces/org/name", Reference(RepoId("org/name", "space"))),
    ],
)
def test_a_reference_gives_its_revision_path_type_and_quant(text, expected):
    assert parse_reference(text, HUB) == expected


@pytest.mark.parametrize("site", ["http://proxy:8081/repo/hf", "proxy:8081/repo/hf", HUB])
def test_urls_of_the_endpoint_and_of_the_hub_are_both_read(site):
    reference = parse_reference(f"{site}/datasets/org/name/blob/main/x", "http://proxy:8081/repo/hf/")
    assert reference == Reference(DATASET, "main", "x")


@pytest.mark.parametrize(
    "text",
    [
        "https://mirror.example/org/name",
        "mirror.example/org/name",
        "https://huggingface.co.example/org/name",
        "https://huggingface.co@mirror.example/org/name",
        "git@mirror.example:org/name.git",
    ],
)
def test_another_host_is_never_suggested_as_an_endpoint(text):
    with pytest.raises(UsageError) as caught:
        parse_reference(text, HUB)
    assert "endpoint" not in caught.value.hint.lower()


@pytest.mark.parametrize(
    "text",
    [
        *("", "/", "./org/name", "C:\\models", "a/b/c", "a--b/c", "org/..", "org/模型", "org/name:", "org/name@"),
        *("hf://", "hf://buckets/org/name", "buckets/org/name", "hf://org/name/../x", "org/" + "x" * 97),
        *(HUB, f"{HUB}/models?search=x", f"{HUB}/collections/org/x", f"{HUB}/buckets/org/name"),
        *(f"{HUB}/org/name/blob/main/%2E%2E/x", f"{HUB}/org/name/tree/%2E%2E", f"{HUB}/org/name/discussions/4"),
    ],
)
def test_what_is_no_repo_is_refused_with_a_hint(text):
    with pytest.raises(UsageError) as caught:
        parse_reference(text, HUB)
    assert caught.value.hint


@pytest.mark.parametrize(
    "text",
    [
        "https://me:SECRET@mirror.example/org/name",
        "https://me:SECRET@huggingface.co/a--b/c",
        "https://me:SECRET/x@huggingface.co/org/name",
        "https://SECRET:1/x@huggingface.co/org/name",
        "https:/me:SECRET@huggingface.co/org/name",
        "git clone https://me:SECRET@huggingface.co/a/b/c",
        "me:SECRET@nowhere",
        "SECRET@mirror.example/org/name",
        "https://mirror.example/org/name?token=SECRET",
    ],
)
def test_credentials_are_never_echoed(text):
    with pytest.raises(UsageError) as caught:
        parse_reference(text, HUB)
    assert "secret" not in (caught.value.message + caught.value.hint).lower()


def test_the_repo_type_fills_in_but_may_not_contradict():
    assert parse_reference("org/name", HUB, "Datasets").repo == DATASET
    assert parse_reference("datasets/org/name", HUB, "dataset").repo == DATASET
    for text, repo_type in [("datasets/org/name", "model"), (f"{HUB}/org/name", "dataset")]:
        with pytest.raises(UsageError, match="repo type"):
            parse_reference(text, HUB, repo_type)
    with pytest.raises(UsageError):
        normal_repo_type("bucket")


@settings(derandomize=True, max_examples=500)
@given(st.text("ab_-./é1", max_size=7))
def test_ids_are_judged_as_huggingface_hub_judges_them(text):
    assert is_repo_id(text) == witness.is_valid_id(text)


PIECES = ["https://", "hf://", "hf.co", "/", "@", ":", "..", "a", "tree", "datasets", "%2F", "\x1b", "\udc80", "[", " "]


@settings(derandomize=True, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_gives_a_valid_id_or_a_printable_error(text):
    found = repo_in_url(text)
    assert found is None or is_repo_id(found.id)
    try:
        assert is_repo_id(parse_reference(text, HUB).repo.id)
    except UsageError as error:
        assert (error.message + error.hint).isprintable()


@pytest.mark.parametrize("text", ["", " ", "..", "a/../b", "/main", "a//b", "a/", "a\\b", "a\nb", "C:x", ".", "\udc80"])
def test_unsafe_revisions_are_refused(text):
    with pytest.raises(UsageError):
        check_revision(text)


def test_revisions_are_stripped():
    assert check_revision(" refs/pr/1\n") == "refs/pr/1"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:secret@mirror.example/org/name.git", MODEL),
        ("git@hf.co:datasets/org/name", DATASET),
        ("http://proxy:8081/repo/hf/datasets/org/name/resolve/main/a/tree/b", DATASET),
        ("http://proxy/hf/org/name", MODEL),
        ("hf://datasets/org/name@main/x", DATASET),
        (f"{HUB}/gpt2/resolve/main/config.json", RepoId("gpt2")),
        (f"{HUB}/api/models/org/name/revision/main", MODEL),
        (f"{HUB}/docs/transformers/installation", None),
        (HUB, None),
        ("/srv/git/org/name", None),
        ("org/name", None),
    ],
)
def test_the_repo_is_read_from_a_git_remote_or_a_recorded_url(url, expected):
    assert repo_in_url(url) == expected


@pytest.mark.parametrize(("page", "revision"), [("", None), ("/tree/v1", "v1"), ("/blob/v1/other.gguf", "v1")])
def test_the_file_that_a_page_shows_is_named(page, revision):
    url = f"{HUB}/org/name{page}?x=1&show_file_info=Q4%2Fm-Q4.gguf#top"
    assert parse_reference(url, HUB) == Reference(MODEL, revision, "Q4/m-Q4.gguf")
