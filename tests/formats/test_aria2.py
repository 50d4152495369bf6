import contextlib
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.aria2 import held_ranges
from tests.formats.specimens import aria2_control

PIECE = 64 * KIB
TOTAL = 4 * PIECE + 100


@pytest.mark.parametrize("order", "<>")
def test_a_control_file_gives_its_whole_pieces_and_chunks_as_held(order):
    control = aria2_control(TOTAL, PIECE, bytes([0b1000_1111]), [(1, PIECE, bytes([0b1001_1111]))], order)
    total, held = held_ranges(control)
    assert total == TOTAL
    assert list(held) == [(0, PIECE + 16 * KIB), (PIECE + 48 * KIB, 2 * PIECE), (4 * PIECE, TOTAL)]


def test_a_cut_control_file_is_unreadable():
    control = aria2_control(TOTAL, PIECE, b"\x80", [(1, PIECE, b"\x80")])
    assert [size for size in range(len(control) + 1) if held_ranges(control[:size])] == [len(control)]


@pytest.mark.parametrize(
    "control",
    [
        aria2_control(TOTAL, 0, b"\x80"),
        aria2_control(2**60, PIECE, b"\x80"),
        aria2_control(TOTAL, PIECE, b"\x80", [(5, PIECE, b"\x80")]),
        b"\0\2" + aria2_control(TOTAL, PIECE, b"\x80")[2:],
    ],
    ids=["no piece length", "short bitfield", "piece outside", "newer version"],
)
def test_a_senseless_control_file_is_unreadable(control):
    assert held_ranges(control) is None


@pytest.mark.skipif(not shutil.which("aria2c"), reason="needs aria2c")
def test_the_control_file_of_a_real_aria2c_names_the_bytes_on_disk(tmp_path):
    content, sent = random.Random(0).randbytes(5 * MIB + 17), 2 * MIB + 100 * KIB

    class HangsUp(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(content[:sent])

    with HTTPServer(("127.0.0.1", 0), HangsUp) as server:
        server.timeout = 30
        serving = threading.Thread(target=server.handle_request)
        serving.start()
        options = ["--no-conf", "--no-proxy=127.0.0.1", "--max-tries=1", "--quiet", f"--dir={tmp_path}"]
        subprocess.run(["aria2c", *options, f"http://127.0.0.1:{server.server_port}/file"], timeout=60, check=False)
        serving.join()
    total, held = held_ranges((tmp_path / "file.aria2").read_bytes())
    assert total == len(content)
    assert list(held) == [(0, sent - sent % (16 * KIB))]
    assert (tmp_path / "file").read_bytes()[: held.total] == content[: held.total]
