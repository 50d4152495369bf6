import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.formats import json_file
from tests.formats.specimens import damage, look, notes

INDEX = "model.safetensors.index.json"

texts = st.text('a,"\\[]{}é\n', max_size=4)
documents = st.recursive(
    st.none() | st.integers(-20, 20) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(documents, st.integers(0, 200), st.integers(0, 1), st.text(',"\\[]{}:0', max_size=1), st.integers(1, 9))
def test_parsing_json_in_pieces_agrees_with_parsing_it_whole(document, offset, removed, inserted, step):
    text = json.dumps([document, document], ensure_ascii=False)
    offset %= len(text) + 1
    data = (text[:offset] + inserted + text[offset + removed :]).encode()
    problem = json_file.syntax_problem(data[start : start + step] for start in range(0, len(data), step))
    try:
        json.loads(data.decode())
    except ValueError:
        assert problem.damage
    else:
        assert problem is None


@pytest.mark.parametrize("text", [b"[,1]", b'{,"a":1}', b"[1,,2]", b"[1,]", b"[1],2", b'{"a",1}', b"[[1,2},3]", b",1"])
def test_a_json_fault_where_two_pieces_meet_is_found(text):
    assert json_file.syntax_problem(bytes([byte]) for byte in text).damage


def test_a_large_tokenizer_is_checked_in_little_memory():
    data = b'{"merges": [' + b'["ab", "c,d"], ' * 270_000 + b"[]]}"
    tracemalloc.start()
    try:
        problems = look("tokenizer.json", data).problems
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert problems == []
    assert peak < 2 * len(data)


def test_a_hole_far_into_a_file_is_located():
    data = json.dumps({"é": ["é"] * 200_000}, ensure_ascii=False).encode()
    start = data.index(b" ", 700_000)
    (problem,) = look("tokenizer.json", data[:start] + bytes(len(data) - start)).problems
    assert (problem.kind, problem.offset) == ("zeroed", start)


@pytest.mark.parametrize(
    "text", [b'{"a": NaN, "a": Infinity}', b"3", b'{\r\n"a": 1\r\n}\r\n', b"[" + b"9" * 5000 + b"]"], ids=range(4)
)
def test_json_that_python_reads_is_healthy(text):
    assert notes("config.json", text) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_a_note_and_a_cut_still_shows(encoding):
    text = '{"weight_map": {"é": "a"}}'
    assert notes("config.json", text.encode(encoding)) == ["oddity"]
    assert look(INDEX, text.encode(encoding)).weight_map == {"é": "a"}
    assert damage("config.json", text[:-1].encode(encoding)) == ["truncated"]


@pytest.mark.parametrize("text", [b'{"url": "a//b", // why\n /* x */ "b": [1,],\n}', b'{"a": 1}\n{"a": 2}\n'])
def test_json_with_comments_or_json_lines_is_a_note(text):
    assert notes("config.json", text) == ["oddity"]


@pytest.mark.parametrize(
    ("text", "kind"),
    [(b'{"a": 1}\n{"a": 1}\n', "surplus"), (b'{"a": {"a": 1} 2}', "malformed"), (b'{"\xff": 1}', "malformed")],
)
def test_a_fault_is_damage_only_where_a_loader_needs_the_file(text, kind):
    assert damage("config.json", text) == [kind]
    assert notes("results.json", text) == [kind]


def test_json_past_the_checks_limits_is_a_note(monkeypatch):
    assert notes("config.json", b"[" * 300_000 + b"0," * 200_000) == ["too-large"]
    monkeypatch.setattr(json_file, "MAX_TOKEN", 1000)
    assert notes("config.json", b'"' + b"a" * 600_000 + b'"') == ["too-large"]
    monkeypatch.setattr(json_file, "MAX_LOADED_VALUES", 2)
    assert notes(INDEX, b'{"weight_map": {"a": "x", "b": "x"}}') == ["too-large"]


def test_a_data_sets_large_json_is_not_read(monkeypatch):
    monkeypatch.setattr(json_file, "MAX_UNNEEDED_SIZE", 4)
    found = look("train.json", b"[1, 2, 3")
    assert (found.format, found.problems) == (None, [])


def test_an_index_needs_a_weight_map_only_if_it_is_a_checkpoints():
    assert damage(INDEX, b"{}") == ["malformed"]
    assert notes("search.index.json", b"[]") == []
    assert notes(INDEX, b'{"weight_map": {"a": ["x"]}}') == ["oddity"]
