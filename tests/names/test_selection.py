import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.core.errors import UsageError
from fetchsafe.names.selection import Selection, select
from tests.support import witness

NAMES = [
    "config.json",
    "README.md",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "vae/config.json",
    "old_vae/x.jsonl",
    "data/a[1].txt",
    "data/a1.txt",
]
SIZES = dict.fromkeys(NAMES, 10)


def paths(**options):
    return select(Selection(**options), SIZES).paths


def refusal(sizes=SIZES, **options):
    with pytest.raises(UsageError) as caught:
        select(Selection(**options), sizes)
    return caught.value


PIECES = ["*", "*", "?", "/", "\\", "vae", "data", ".json", "config", "[a-m]", "[!c]", "[", "README", "readme"]
PATTERNS = st.lists(st.lists(st.sampled_from(PIECES), max_size=3).map("".join), max_size=3).map(tuple)


@settings(derandomize=True, max_examples=400)
@given(PATTERNS, PATTERNS)
def test_globs_agree_with_huggingface_hub(include, exclude):
    expected = witness.filtered(NAMES, allow_patterns=list(include) or None, ignore_patterns=list(exclude))
    if expected:
        assert paths(include=include, exclude=exclude) == expected
    else:
        assert refusal(include=include, exclude=exclude).hint


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.safetensors", ["model.safetensors", "model.safetensors.index.json"]),
        ("vae/*", ["vae/config.json", "old_vae/x.jsonl"]),
        ("^config|md$", ["config.json", "README.md"]),
        ("x.jsonll?", ["old_vae/x.jsonl"]),
        ("a[[:digit:]]", ["data/a1.txt"]),
    ],
)
def test_hfd_patterns_are_unanchored_expressions(pattern, expected):
    assert paths(include=(pattern,), dialect="hfd") == expected


def test_a_bad_hfd_pattern_is_a_usage_error():
    assert "not a valid pattern" in refusal(exclude=("(",), dialect="hfd").message


def test_files_folders_and_patterns_add_up_in_listing_order():
    assert paths(files=("vae/", ".\\data\\a1.txt", "*.md"), include=("*.bin",)) == [
        "README.md",
        "pytorch_model.bin",
        "vae/config.json",
        "data/a1.txt",
    ]


def test_a_literal_name_beats_its_reading_as_a_glob():
    assert paths(files=("data/a[1].txt",)) == paths(include=("data/a[1].txt",)) == ["data/a[1].txt"]


def test_only_files_named_exactly_survive_exclude_and_weights():
    assert paths(files=("config.json", "vae"), exclude=("*.json",)) == ["config.json"]
    assert "pytorch_model.bin" in paths(files=("pytorch_model.bin",), include=("*",), weights="auto")


def test_an_excluded_copy_does_not_displace_the_other():
    assert "pytorch_model.bin" in paths(exclude=("*.safetensors",), weights="auto")


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [("confg.json", "config.json"), ("readme.md", "README.md"), ("x.jsonl", "old_vae/x.jsonl"), ("VAE", "vae")],
)
def test_a_missing_file_gets_the_nearest_name(typed, nearest):
    assert refusal(files=("config.json", typed)).hint == f"did you mean {nearest}?"


def test_the_nearest_name_is_found_among_many_files():
    sizes = {f"data/train-{number:06}.parquet": 1 for number in range(20_000)}
    assert "data/train-012345.parquet" in refusal(sizes, files=("data/trian-012345.parquet",)).hint


def test_an_idle_pattern_warns_among_others_and_fails_alone():
    selected = select(Selection(include=("*.md", "*.safetensor"), exclude=("*.h5",)), SIZES)
    warnings = [warning.replace('"', "'") for warning in selected.warnings]  # Windows' quotes
    assert warnings == ["--include '*.safetensor' matches no file", "--exclude '*.h5' matches no file"]
    assert "model.safetensors" in refusal(include=("*.safetensor",)).hint
    assert "--exclude" in refusal(exclude=("*",)).message


def test_an_empty_repo_is_an_error_only_with_filters():
    assert select(Selection(), {}).paths == []
    assert "no files" in refusal({}, include=("*",)).message
    assert refusal(files=("",)).hint
