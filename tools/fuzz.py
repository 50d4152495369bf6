"""Fuzzes the format checks with atheris, one parser and one process at a time.

python tools/fuzz.py                      every parser, for two minutes each
python tools/fuzz.py gguf --seconds 600
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

with atheris.instrument_imports(include=["fetchsafe"]):
    from fetchsafe.formats import aria2, dispatch, json_file, sets, standins

from tests.formats import specimens

MEMORY_LIMIT_MB = 512
SECONDS_FOR_AN_INPUT = 10
MAX_INPUT = 16_384
MAX_DETAIL = 300

Target = tuple[Callable[[bytes], None], list[bytes]]


def inspecting(name: str, *more_seeds: bytes) -> Target:
    def run(data: bytes) -> None:
        found = specimens.look(name, data, deep=True)
        findings = sets.check_sets({name: found}, {name: len(data)}, [name], None)
        for problem in found.problems + [problem for _, problem in findings]:
            assert len(problem.detail) <= MAX_DETAIL and problem.detail.isprintable(), problem

    return run, [specimens.SOUND.get(name, b""), *more_seeds]


def json_in_pieces(data: bytes) -> None:
    """Also holds the piecewise validator to the verdict of the parser that reads a document whole."""
    specimens.look("config.json", data)
    step = 1 + len(data) % 7
    problem = json_file.syntax_problem(data[start : start + step] for start in range(0, len(data), step))
    if problem and not problem.damage:
        return
    try:
        json.loads(data.decode(), parse_int=len)
    except (ValueError, RecursionError):
        assert problem is not None
    else:
        assert problem is None, problem


def control_file(data: bytes) -> None:
    if parsed := aria2.held_ranges(data):
        total, held = parsed
        assert all(0 <= start < end <= total for start, end in held)


def stand_in(data: bytes) -> None:
    problem = standins.identify(data, len(data))
    assert problem is None or (len(problem.detail) <= MAX_DETAIL and problem.detail.isprintable())
    for name in ("model.bin", "vocab.txt"):
        dispatch.inspect(name, lambda offset, length: data[offset : offset + length], len(data))


def targets() -> dict[str, Target]:
    sound = specimens.SOUND
    return {
        "safetensors": inspecting("model.safetensors"),
        "gguf": inspecting("model.gguf", specimens.gguf_file(version=1), specimens.gguf_file(order=">")),
        "zip": inspecting("pytorch_model.bin", sound["deflated.pt"], sound["arrays.npz"]),
        "distcp": inspecting("__0_0.distcp", sound["pytorch_model.bin"] * 2),
        "torch-legacy": inspecting("legacy.pth"),
        "json": (json_in_pieces, [sound["config.json"], b'// note\n{"a": 1,}', "[1, {}]".encode("utf-16")]),
        "index": inspecting("model.safetensors.index.json"),
        "onnx": inspecting("model.onnx", specimens.onnx_file(location="a.data", offset="8", length="24")),
        "npy": inspecting("array.npy"),
        "stand-ins": (stand_in, [specimens.POINTER, specimens.PAGE, b'{"error": ["no"]}', b"<Error><Code>No</Code>"]),
        "tar": inspecting("shard.tar", sound["shard.tar.gz"]),
        "arrow": inspecting("stream.arrow", sound["file.arrow"]),
        "aria2": (control_file, [specimens.aria2_control(300_000, 65_536, b"\xa0", [(1, 65_536, b"\xc0")])]),
        "sentencepiece": inspecting("tokenizer.model"),
        "msgpack": inspecting("flax_model.msgpack"),
        "hdf5": inspecting("tf_model.h5", bytes(512) + sound["tf_model.h5"]),
        "parquet": inspecting("train.parquet"),
    }


def fuzz_here(name: str, seconds: int, folder: Path) -> None:
    """Does not return: libFuzzer ends the process."""
    run, seeds = targets()[name]
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = {
        "max_total_time": seconds,
        "rss_limit_mb": MEMORY_LIMIT_MB,
        "timeout": SECONDS_FOR_AN_INPUT,
        "max_len": MAX_INPUT,
        "artifact_prefix": f"{corpus}-",
    }
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{key}={value}" for key, value in options.items())], run)
    atheris.Fuzz()


def survives(name: str, seconds: int, folder: Path) -> bool:
    command = [sys.executable, __file__, name, "--seconds", str(seconds), "--folder", str(folder), "--here"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    done = re.search(r"Done (\d+) runs in (\d+) second", result.stdout)
    if result.returncode or not done:
        print(f"{name}: FAILED", *result.stdout.splitlines()[-30:], sep="\n", flush=True)
        return False
    print(f"{name}: {int(done[1]):,} inputs in {done[2]} s, no failure", flush=True)
    return True


def main() -> int:
    names = list(targets())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parsers", nargs="*", help=", ".join(names))
    parser.add_argument("--seconds", type=int, default=120, help="for each parser")
    parser.add_argument("--folder", type=Path, help="keeps the corpus and failing inputs; a new one by default")
    parser.add_argument("--here", action="store_true", help="fuzz one parser in this process, with libFuzzer's log")
    arguments = parser.parse_args()
    if unknown := set(arguments.parsers) - set(names):
        parser.error(f"no such parser: {', '.join(sorted(unknown))}")
    chosen = arguments.parsers or names
    folder = arguments.folder or Path(tempfile.mkdtemp(prefix="fetchsafe-fuzz-"))
    if arguments.here:
        fuzz_here(chosen[0], arguments.seconds, folder)
    failed = [name for name in chosen if not survives(name, arguments.seconds, folder)]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
