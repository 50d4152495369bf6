import pytest

from tests.formats.specimens import damage, field, look, notes, onnx_file, sentencepiece_file, sentencepiece_pieces

NAME = "model.onnx"


def real_model():
    onnx, numpy = pytest.importorskip("onnx"), pytest.importorskip("numpy")
    make = onnx.helper

    def tensor(name):
        return onnx.numpy_helper.from_array(numpy.ones((5, 7), numpy.float32), name)

    branch = make.make_graph([make.make_node("Constant", [], ["c"], value=tensor("c"))], "branch", [], [])
    choice = make.make_node("If", ["x"], ["y"], then_branch=branch)
    return make.make_model(make.make_graph([choice], "main", [], [], [tensor("w"), tensor("v")]))


def test_a_real_onnx_model_passes_whole_and_fails_at_every_cut():
    data = real_model().SerializeToString()
    assert notes(NAME, data) == []
    assert all(damage(NAME, data[:size]) == ["truncated"] for size in range(1, len(data)))


@pytest.mark.parametrize("one_file", [True, False])
def test_real_external_data_is_found_with_its_size(tmp_path, one_file):
    pytest.importorskip("onnx").save_model(
        real_model(),
        tmp_path / NAME,
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="weights.data",
        size_threshold=0,
        convert_attribute=True,
    )
    written = {path.name: path.stat().st_size for path in tmp_path.iterdir() if path.name != NAME}
    assert len(written) == (1 if one_file else 3)
    assert look(NAME, (tmp_path / NAME).read_bytes()).external_data == written


def test_external_data_without_a_length_takes_what_the_shape_needs():
    assert look(NAME, onnx_file(location="w", offset="100")).external_data == {"w": 124}


@pytest.mark.parametrize("external", [{"offset": "0"}, {"location": "w", "length": "-1"}])
def test_a_senseless_external_tensor_is_damage(external):
    assert damage(NAME, onnx_file(**external)) == ["malformed"]


def test_unknown_fields_are_healthy_and_zeros_are_not():
    assert notes(NAME, onnx_file() + field(999, b"new")) == []
    assert damage(NAME, onnx_file()[:-4] + bytes(4)) == ["zeroed"]


def test_a_packed_number_may_not_run_past_its_field():
    tensor = field(1, b"\x81") + field(2, 1)
    assert damage(NAME, onnx_file() + field(7, field(5, tensor))) == ["malformed"]


def test_deeply_nested_onnx_graphs_are_a_note():
    assert notes(NAME, onnx_file(nesting=400)) == ["too-large"]


def test_a_tokenizer_cut_inside_a_piece_is_damage_and_between_pieces_a_note():
    pieces = sentencepiece_pieces(3000) + field(1, field(1, b"long" * 50)) + sentencepiece_pieces(50)
    assert notes("spiece.model", pieces + sentencepiece_file()) == []
    assert notes("spiece.model", pieces) == ["oddity"]
    assert damage("spiece.model", pieces[:-1]) == ["truncated"]
    assert damage("spiece.model", pieces + bytes(5000)) == ["zeroed"]
