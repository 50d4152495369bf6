import pytest

from fetchsafe.formats.base import Inspection, Problem, Split
from fetchsafe.formats.sets import check_sets

INDEX = "model.safetensors.index.json"
A, B, C = SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
OTHER = "model.safetensors"


def index_of(*shards):
    return Inspection("index", weight_map={f"t{number}": shard for number, shard in enumerate(shards)})


def judge(inspections, present, listed=None, selected=None):
    sizes = dict.fromkeys(inspections, 100) | (present if isinstance(present, dict) else dict.fromkeys(present, 100))
    return [(path, problem.kind, problem.damage) for path, problem in check_sets(inspections, sizes, listed, selected)]


@pytest.mark.parametrize(
    ("present", "listed", "selected", "expected"),
    [
        (SHARDS, None, None, []),
        ([A, C], None, None, [(B, "missing", True)]),
        ([A, C], SHARDS, None, [(B, "missing", True)]),
        ([A, C], SHARDS, [A, C], []),
        ([A, C], SHARDS, SHARDS, []),
        ([], None, None, []),
        ([OTHER], [*SHARDS, OTHER], None, []),
        ([A, C], [A, C], None, [(INDEX, "broken-set", True)]),
        ([A, C], [A, C, OTHER], [A, C], [(INDEX, "broken-set", True)]),
        ([A], [A, C], None, [(INDEX, "broken-set", True), (C, "missing", True)]),
        ([], [INDEX, "other/" + OTHER, "training_args.bin"], None, [(INDEX, "broken-set", True)]),
        ([OTHER], [OTHER], None, [(INDEX, "stale-index", False)]),
        ([OTHER], None, None, [(INDEX, "stale-index", False)]),
        ([*SHARDS, "consolidated.safetensors", "model-00001-of-00009.safetensors"], None, None, []),
    ],
)
def test_an_indexs_shards_are_judged_by_the_disk_the_file_list_and_the_selection(present, listed, selected, expected):
    assert judge({INDEX: index_of(*SHARDS)}, present, listed, selected) == expected


def test_shards_lie_relative_to_their_index():
    inspections = {"unet/m.bin.index.fp16.json": index_of("a.bin", "./sub/b.bin", "../c.bin")}
    assert judge(inspections, ["unet/a.bin"]) == [("c.bin", "missing", True), ("unet/sub/b.bin", "missing", True)]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc/x", "..\\x", "C:x", "\\\\host\\x", "a\0b", "", "."])
def test_a_path_that_leaves_the_repo_is_reported_on_the_file_that_names_it(name):
    assert judge({INDEX: index_of(name)}, []) == [(INDEX, "unsafe-path", True)]
    assert judge({"m.onnx": Inspection(external_data={name: 1})}, []) == [("m.onnx", "unsafe-path", True)]


def test_an_absent_tensor_is_a_note_unless_the_shard_is_at_fault():
    inspections = {INDEX: index_of(OTHER), OTHER: Inspection(tensors=frozenset({"t0", "extra"}))}
    assert judge(inspections, []) == []
    inspections[OTHER].tensors = frozenset()
    assert judge(inspections, []) == [(INDEX, "stale-index", False)]
    inspections[OTHER].problems.append(Problem("truncated", "1 of 2 B"))
    assert judge(inspections, []) == []


@pytest.mark.parametrize(
    ("present", "absent"),
    [
        ([A, C], [B]),
        (["m-00000-of-00002.pt", "m-00001-of-00002.pt"], []),
        (["m-00000-of-00002.pt", "m-00002-of-00002.pt"], ["m-00001-of-00002.pt"]),
        (["a/m_00001-of-000002.fp16.bin"], ["a/m_00002-of-000002.fp16.bin"]),
        ([f"m-{number}-of-11.pt" for number in range(2, 12)], ["m-1-of-11.pt"]),
        (
            ["model_00001_of_00003.safetensors", "model_00003_of_00003.safetensors"],
            ["model_00002_of_00003.safetensors"],
        ),
        (["m_01_of_02.pt"], ["m_02_of_02.pt"]),
        (["m_1_of_3.pt", "m_3_of_3.pt"], ["m_2_of_3.pt"]),
        (["sparse_2_of_4.safetensors"], []),
        (["m.gguf.part2of2"], ["m.gguf.part1of2"]),
        (["train-00001-of-00005.parquet", "sparse-2of4.safetensors", "._" + A, "run-1-of-2/m.pt"], []),
    ],
)
def test_numbered_shards_without_an_index_are_judged_by_their_numbers(present, absent):
    assert judge({}, present) == [(path, "missing", True) for path in absent]
    assert judge({}, present, selected=present) == []


def test_the_file_list_says_where_a_shard_numbering_starts_and_ends():
    listed = [f"m-{number}-of-2.pt" for number in range(3)]
    assert judge({}, listed[1:2], listed) == [(listed[0], "missing", True), (listed[2], "missing", True)]
    assert judge({}, [B, C], [B, C]) == [(B, "broken-set", True)]
    assert judge({}, [], [A, B]) == []


def test_shards_of_an_unreadable_index_are_judged_by_their_numbers():
    assert judge({INDEX: Inspection("index", [Problem("truncated", "")])}, [A, B]) == [(C, "missing", True)]


def test_an_absurd_numbering_is_a_note():
    assert judge({}, ["m-1-of-999999999.pt"]) == [("m-1-of-999999999.pt", "too-large", False)]


def test_gguf_parts_must_agree_with_their_names_and_each_other():
    first, second = "q4-00001-of-00002.gguf", "q4-00002-of-00002.gguf"
    parts = {first: Inspection(split=Split(0, 2, 0, 5)), second: Inspection(split=Split(1, 2, 5, 5))}
    assert judge(parts, [], [*parts, "q8-00001-of-00002.gguf", "q8-00002-of-00002.gguf"]) == []
    assert judge({first: parts[first]}, []) == [(second, "missing", True)]
    assert judge({first: parts[first]}, [], [first]) == [(first, "broken-set", True)]
    assert judge(parts | {second: parts[first]}, []) == [(second, "broken-set", True)]
    assert judge(parts | {second: Inspection(split=Split(1, 2, 4, 5))}, []) == [(first, "broken-set", True)]
    assert judge({"renamed.gguf": parts[first]}, []) == [("renamed.gguf", "oddity", False)]


def test_onnx_external_data_must_be_present_and_long_enough():
    model, data = "onnx/model.onnx", "onnx/model.onnx_data"
    inspections = {model: Inspection(external_data={"model.onnx_data": 100})}
    assert judge(inspections, {data: 100}) == judge(inspections, {data: 101}) == []
    assert judge(inspections, {data: 99}) == [(data, "truncated", True)]
    assert judge(inspections, []) == [(data, "missing", True)]
    assert judge(inspections, [], [model, data], [model]) == []
    assert judge(inspections, [], [model]) == [(model, "broken-set", True)]
    assert judge(inspections | {data: Inspection(problems=[Problem("lfs-pointer", "")])}, {data: 99}) == []


def test_external_data_of_two_models_is_reported_once_with_the_larger_size():
    inspections = {f"{need}.onnx": Inspection(external_data={"w": need}) for need in (50, 90)}
    ((path, problem),) = check_sets(inspections, {"50.onnx": 1, "90.onnx": 1, "w": 10}, None, None)
    assert (path, problem.detail, problem.expected_size) == ("w", "10 of 90 B", 90)
