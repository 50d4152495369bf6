"""ModelScope's repos as people type or paste them. Nothing here connects."""

import pytest

from fetchsafe import UsageError
from fetchsafe.names.reference import parse_reference, registry_mirror

HUB = "https://huggingface.co"
URI = "modelscope://org/name"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"\ufeff {URI}\r\n", (URI, None, None, None)),
        ("ModelScope://models/org/name@v1/a/b.txt", (URI, "v1", "a/b.txt", None)),
        (f"{URI}:Q4_K_M", (URI, None, None, "Q4_K_M")),
        ("modelscope-ai://datasets/org/name", ("modelscope-ai://datasets/org/name", None, None, None)),
        ("https://www.modelscope.ai/models/org/name", ("modelscope-ai://org/name", None, None, None)),
        ("modelscope.cn/models/org/name/summary", (URI, None, None, None)),
        ("https://modelscope.cn/models/org/name/files?version=v1", (URI, "v1", None, None)),
        ("https://modelscope.cn/models/org/name/file/view/master/a%20b.txt?status=1", (URI, "master", "a b.txt", None)),
        ("https://modelscope.cn/models/org/name/resolve/v1/a/b", (URI, "v1", "a/b", None)),
        ("https://oauth2:secret@www.modelscope.cn/org/name.git", (URI, None, None, None)),
        ("https://modelscope.cn/datasets/org/name/files", ("modelscope://datasets/org/name", None, None, None)),
        ("modelscope/name", ("modelscope/name", None, None, None)),
    ],
)
def test_modelscope_uris_and_urls_are_parsed(text, expected):
    found = parse_reference(text, HUB)
    assert (str(found.repo), found.revision, found.path, found.quant) == expected


@pytest.mark.parametrize(
    "text",
    [
        "modelscope://",
        "modelscope://name",
        "modelscope://spaces/org/name",
        "modelscope://org/..",
        "https://modelscope.cn",
        "https://modelscope.cn/studios/org/name",
        "https://modelscope.cn/api/v1/models/org/name/repo?FilePath=a",
        "https://modelscope.cn.example/models/org/name",
    ],
)
def test_what_is_no_repo_is_refused(text):
    with pytest.raises(UsageError):
        parse_reference(text, HUB)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (" ModelScope ", "modelscope://"),
        ("https://www.modelscope.ai/", "modelscope-ai://"),
        ("https://modelscope.cn/models/org/name/files", URI),
        (f"{URI}@release%2Fv1", f"{URI}@release%2Fv1"),
        ("./modelscope", None),
        ("https://hf-mirror.com", None),
    ],
)
def test_a_modelscope_mirror_gets_one_normal_address(text, address):
    assert registry_mirror(text) == address
    assert address is None or registry_mirror(address) == address
