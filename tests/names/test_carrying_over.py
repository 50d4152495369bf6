"""Which files of a later commit an update takes."""

import pytest

from fetchsafe.names.carrying_over import Held, carry_over
from fetchsafe.names.selection import Selection

ALL, AUTO = Selection(), Selection(weights="auto")
SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json"
SPLIT = "Q4_0/m-Q4_0-00001-of-00002.gguf Q4_0/m-Q4_0-00002-of-00002.gguf"
TRAIN_2, TRAIN_1 = "train-00000-of-00002.parquet train-00001-of-00002.parquet", "train-00000-of-00001.parquet"
PIPELINE, PART = "model_index.json unet/diffusion_pytorch_model.safetensors", "vae/config.json vae/model.safetensors"

# name: (held, also in its commit, selection, the later commit, what is taken; or None if something is lost)
CASES = {
    "one file becomes shards": ("model.safetensors", "", None, f"{SHARDS} tf_model.h5", SHARDS),
    "shards become one file": (SHARDS, "", None, "model.safetensors model.fp16.safetensors", "model.safetensors"),
    "a set is completed": (SHARDS.split()[0], SHARDS, None, SHARDS, SHARDS),
    "a quant is split into a folder": ("m-Q4_0.gguf", "", None, f"{SPLIT} m-Q8_0.gguf", SPLIT),
    "a quant has gone": ("m-Q4_0.gguf m-Q8_0.gguf", "", ALL, "m-Q4_K_M.gguf m-Q8_0.gguf", None),
    "auto follows a conversion": ("pytorch_model.bin", "", AUTO, "model.safetensors tf_model.h5", "model.safetensors"),
    "nothing else does": ("pytorch_model.bin", "", ALL, "model.safetensors", None),
    "auto adds no format": ("pytorch_model.bin", "", AUTO, "pytorch_model.bin model.safetensors", "pytorch_model.bin"),
    "a spare format may go": ("model.safetensors tf_model.h5", "", ALL, "model.safetensors", "model.safetensors"),
    "unless it was chosen": ("model.safetensors tf_model.h5", "", None, "model.safetensors", None),
    "a collection grows in its own precision": (
        "a.safetensors",
        "",
        ALL,
        "a.safetensors b.safetensors a-fp8.safetensors",
        "a.safetensors b.safetensors",
    ),
    "a deleted file stays deleted": ("config.json", "README.md", ALL, "config.json README.md", "config.json"),
    "a named file has gone": ("a.txt d/b.txt", "", Selection(("a.txt", "d")), "d/b.txt d/c.txt e", "d/b.txt d/c.txt"),
    "a pipeline gains a part": (PIPELINE, "", None, f"{PIPELINE} {PART} vae/model.onnx", f"{PIPELINE} {PART}"),
    "a split is sharded anew": (TRAIN_2, "", None, f"{TRAIN_1} test-00000-of-00001.parquet", TRAIN_1),
    "a part of a split is not": (TRAIN_2.split()[0], TRAIN_2, None, TRAIN_1, None),
}


@pytest.mark.parametrize(("held", "unheld", "selection", "later", "taken"), CASES.values(), ids=CASES)
def test_what_is_carried_over(held, unheld, selection, later, taken):
    names, sizes = frozenset(held.split()), dict.fromkeys(later.split(), 1000)
    here = Held(names, names.union(unheld.split()), [selection] if selection else [])
    found = carry_over(here, changed=names.intersection(sizes), sizes=sizes)
    assert (None if found.lost else found.paths) == (taken and set(taken.split()))
