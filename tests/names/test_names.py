import ntpath
import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.core.errors import ListingError
from fetchsafe.names.paths import is_forbidden_on_windows, is_litter, is_safe, refuse_collisions
from fetchsafe.names.shards import series_of


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "C:", " "]), max_size=7).map("".join))
def test_a_safe_name_stays_inside_its_folder_on_every_system(name):
    if is_safe(name):
        assert posixpath.normpath(posixpath.join("/root", name)).startswith("/root/")
    if is_safe(name) and not is_forbidden_on_windows(name):
        assert ntpath.normpath(ntpath.join("D:\\root", name)).startswith("D:\\root\\")


@pytest.mark.parametrize(
    "name", ["", "a\0b", "a/", ".FetchSafe/x", "sub/.git/config", ".git./hooks/x", ".cache/huggingface/x", "a" * 5000]
)
def test_unsafe_names_are_refused(name):
    assert not is_safe(name)


@pytest.mark.parametrize("name", [".gitattributes", ".github/x", "a..b", "..a", ".cache/x", "模型 [1] #2 100%?.bin"])
def test_odd_but_safe_names_are_accepted(name):
    assert is_safe(name)


@pytest.mark.parametrize("names", [["A", "a"], ["caf\u00e9", "cafe\u0301"], ["a", "A/b"], ["x/a/b/c", "x/A"]])
def test_names_collide_only_where_case_is_folded(names):
    refuse_collisions(names, folds_case=False)
    with pytest.raises(ListingError, match="collide"):
        refuse_collisions(names, folds_case=True)


@pytest.mark.parametrize("names", [["a", "a/b"], ["a/b/c", "a/b"]])
def test_a_file_and_a_folder_of_one_name_collide_everywhere(names):
    with pytest.raises(ListingError, match="collide"):
        refuse_collisions(names, folds_case=False)


@pytest.mark.parametrize("name", ["what?", "a:b", "nul", "sub/COM1.txt", "dot./x", "space ", "a\\b"])
def test_names_that_only_windows_refuses(name):
    assert is_safe(name) and is_forbidden_on_windows(name)


def test_file_managers_litter_is_recognised():
    assert list(map(is_litter, ["sub/._model.safetensors", ".DS_Store", "a._b"])) == [True, True, False]


def test_shards_of_one_set_share_a_series():
    assert series_of("m-00001-of-00003.bin") == series_of("m-00002-of-00003.bin") != series_of("m-00001-of-00004.bin")
    assert series_of("model-7b.bin") is None
