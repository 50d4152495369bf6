"""Small sound files of each format, built with the standard library. The fuzzer starts from them too."""

import gzip
import io
import json
import struct
import tarfile
import zipfile

from fetchsafe.formats.dispatch import inspect

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 123456\n"
PAGE = b"<!DOCTYPE html>\n<html><head><title>Sign in &amp; continue</title></head><body></body></html>"


def look(name, data, deep=False, is_piece=False):
    def read_at(offset, length):
        assert offset >= 0 and length > 0 and offset + length <= len(data)
        return data[offset : offset + length]

    return inspect(name, read_at, len(data), deep=deep, is_piece=is_piece)


def damage(name, data, deep=False):
    return [problem.kind for problem in look(name, data, deep).problems if problem.damage]


def notes(name, data, deep=False):
    """The kinds of the notes on a file that has no damage."""
    problems = look(name, data, deep).problems
    assert not any(problem.damage for problem in problems), problems
    return [problem.kind for problem in problems]


def filler(length):
    return (bytes(range(1, 252)) * (length // 251 + 1))[:length]


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def safetensors_file(count=3):
    header = {f"t{n}": {"dtype": "F32", "shape": [2, 3], "data_offsets": [24 * n, 24 * n + 24]} for n in range(count)}
    return framed({"__metadata__": {"format": "pt"}, **header}, filler(24 * count))


def gguf_file(tensors=(("a", (32, 2), 8, 68), ("b", (8,), 0, 32)), keys=(), version=3, order="<", offsets=None):
    """`tensors` are (name, shape, type, bytes), and `keys` are (name, type, packed value)."""
    length = order + ("I" if version == 1 else "Q")

    def string(text):
        return struct.pack(length, len(text)) + text.encode()

    words = struct.pack(order + "I", 8) + struct.pack(length, 3) + b"".join(map(string, ["a", "", "word"]))
    keys = [("tokenizer.ggml.tokens", 9, words), *keys]
    out = b"GGUF" + struct.pack(order + "I", version) + struct.pack(length, len(tensors))
    out += struct.pack(length, len(keys))
    out += b"".join(string(key) + struct.pack(order + "I", type_) + value for key, type_, value in keys)
    data = b""
    for index, (name, shape, type_, size) in enumerate(tensors):
        out += string(name) + struct.pack(order + "I", len(shape)) + b"".join(struct.pack(length, n) for n in shape)
        out += struct.pack(order + "IQ", type_, offsets[index] if offsets else len(data))
        data += filler(size) + bytes(-size % 32)
    return out + bytes(-len(out) % 32) + data


def zip_file(entries, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def storage_pickle(counts, class_name=b"FloatStorage", legacy=False):
    """A list of persistent ids. After the first, they reach their strings through the memo, as torch's do."""
    out = b"\x80\x02]("
    for key, count in enumerate(counts):
        out += b"(h\x01h\x02" if key else b"(X\x07\0\0\0storageq\x01ctorch\n" + class_name + b"\nq\x02"
        out += b"X\x01\0\0\0%dX\x03\0\0\0cpuJ" % key + struct.pack("<i", count) + b"N" * legacy + b"tQ"
    return out + b"e."


def torch_records(root="archive"):
    records = {"data.pkl": storage_pickle([4, 100]), "data/0": filler(16), "data/1": filler(400), "version": b"3\n"}
    return {f"{root}/{name}": content for name, content in records.items()}


def torch_legacy_file(class_name=b"FloatStorage"):
    magic = b"\x80\x02\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little") + b"."
    keys = b"\x80\x02](X\x01\0\0\x000X\x01\0\0\x001e."
    data = b"".join(struct.pack("<q", count) + filler(4 * count) for count in (4, 6))
    return magic + b"\x80\x02M\xe9\x03.\x80\x02}." + storage_pickle([4, 6], class_name, legacy=True) + keys + data


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def onnx_file(nesting=1, **external):
    tensor = field(1, 2) + field(1, 3) + field(2, 1)
    if external:
        pairs = (field(13, field(1, key.encode()) + field(2, value.encode())) for key, value in external.items())
        tensor += b"".join(pairs) + field(14, 1)
    else:
        tensor += field(9, filler(24))
    graph = field(5, tensor)
    for _ in range(nesting):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    return field(1, 8) + field(7, graph) + field(8, field(2, 17))


def sentencepiece_pieces(count=40):
    return b"".join(field(1, field(1, b"piece%d" % n) + b"\x15" + struct.pack("<f", -n)) for n in range(count))


def sentencepiece_file(count=40):
    return sentencepiece_pieces(count) + field(2, field(3, 1)) + field(3, field(1, b"identity"))


def msgpack_file():
    array = b"\x93\x92\x02\xcd\x01\x00\xa8bfloat16\xc4\x18" + filler(24)
    scalars = b"\xdc\0\x04\xc0\xcb" + bytes(8) + b"\xd5\x02ab\xd1\xff\xfe"
    return b"\x82\xa6params\x81\xa1w\xc7" + bytes([len(array), 1]) + array + b"\xd9\x04step" + scalars


def arrow_stream():
    def message(header_type, body):
        table = struct.pack("<I6HihBxq", 16, 12, 16, 4, 6, 0, 8, 12, 4, header_type, len(body))
        return b"\xff" * 4 + struct.pack("<I", len(table)) + table + body

    return message(1, b"") + message(3, filler(32)) + b"\xff" * 4 + bytes(4)


def npy_file(header=b"{'descr': [('a', '<f4', (2,)), ('b', '<U1')], 'fortran_order': False, 'shape': (3L,), }\n"):
    return b"\x93NUMPY\x01\0" + struct.pack("<H", len(header)) + header + filler(36)


def tar_file(format_=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format_) as archive:
        for name in ("a.txt", "long/" * 25 + "b.txt"):
            member = tarfile.TarInfo(name)
            member.size = 600
            archive.addfile(member, io.BytesIO(filler(600)))
        end = archive.offset + 1024
    return buffer.getvalue()[:end]


def aria2_control(total, piece_length, bitfield, partial=(), order=">"):
    out = (b"\0\1" if order == ">" else b"\0\0") + struct.pack(
        order + "IIIQQI", 0, 0, piece_length, total, 0, len(bitfield)
    )
    out += bitfield + struct.pack(order + "I", len(partial))
    return out + b"".join(struct.pack(order + "III", index, size, len(bits)) + bits for index, size, bits in partial)


SOUND = {
    "model.safetensors": safetensors_file(),
    "model.gguf": gguf_file(),
    "pytorch_model.bin": zip_file(torch_records()),
    "deflated.pt": zip_file(torch_records(), zipfile.ZIP_DEFLATED),
    "legacy.pth": torch_legacy_file(),
    "model.onnx": onnx_file(),
    "tokenizer.model": sentencepiece_file(),
    "flax_model.msgpack": msgpack_file(),
    "train.parquet": b"PAR1\x15" + filler(40) + b"\x15" + filler(19) + struct.pack("<I", 20) + b"PAR1",
    "file.arrow": b"ARROW1\0\0" + arrow_stream() + filler(16) + struct.pack("<I", 16) + b"ARROW1",
    "stream.arrow": arrow_stream(),
    "array.npy": npy_file(),
    "arrays.npz": zip_file({"a.npy": npy_file()}, zipfile.ZIP_DEFLATED),
    "tf_model.h5": b"\x89HDF\r\n\x1a\n\x02\x08\x08\0" + struct.pack("<4Q", 0, 2**64 - 1, 100, 48) + filler(56),
    "shard.tar": tar_file(),
    "shard.tar.gz": gzip.compress(tar_file(), mtime=0),
    "config.json": '{"a": [1.5e-3, -Infinity, {"b": null}], "é\\n\\ud83d\\ude00": true}'.encode(),
    "model.safetensors.index.json": b'{"metadata": {"n": 1}, "weight_map": {"a": "m-1-of-2.bin", "b": "../c"}}',
}
