"""The listings follow the layouts of well-known repos, with sizes in rough megabytes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.core.errors import UsageError
from fetchsafe.names.selection import Selection, select
from fetchsafe.names.weights import auto_saving


def listing(text):
    """`name=size` words, where a size of 1 is left out."""
    return {name: int(size or 1) * 10**6 for name, _, size in (word.partition("=") for word in text.split())}


def shards(pattern, count, size):
    return "".join(f" {pattern.format(f'{number:05}-of-{count:05}')}={size} " for number in range(1, count + 1))


def chosen(sizes, **options):
    return set(select(Selection(**options), sizes).paths)


def dropped(sizes, **options):
    return set(sizes) - chosen(sizes, **options)


def large(sizes, **options):
    return {path for path in chosen(sizes, **options) if sizes[path] > 10**6}


def refusal(sizes, **options):
    with pytest.raises(UsageError) as caught:
        chosen(sizes, **options)
    return caught.value


GPT2 = listing("""config.json merges.txt model.safetensors=548 pytorch_model.bin=548 tf_model.h5=498
    flax_model.msgpack=498 rust_model.ot=703 64.tflite=496 64-fp16.tflite=248 onnx/config.json
    onnx/decoder_model.onnx=654 onnx/decoder_with_past_model.onnx=654
    coreml/fill-mask/float32_model.mlpackage/Data/com.apple.CoreML/weights/weight.bin=530""")
SENTENCES = listing("""modules.json model.safetensors=90 pytorch_model.bin=90 2_Dense/pytorch_model.bin=3
    onnx/model.onnx=90 onnx/model_O4.onnx=45 onnx/model_qint8_avx512_vnni.onnx=23
    openvino/openvino_model.bin=90 openvino/openvino_model.xml openvino/openvino_model_qint8_quantized.bin=23""")
LLAMA = listing(
    "config.json model.safetensors.index.json original/params.json original/tokenizer.model "
    "original/consolidated.00.pth=16000" + shards("model-{}.safetensors", 4, 4000)
)
DIFFUSION = listing("""model_index.json v1-5.ckpt=4270 v1-5.safetensors=4270 offset-lora_1.0.safetensors=50
    unet/diffusion_pytorch_model.safetensors=3400 unet/diffusion_pytorch_model.bin=3400
    unet/diffusion_pytorch_model.fp16.safetensors=1700 unet/diffusion_pytorch_model.non_ema.bin=3400
    unet/diffusion_flax_model.msgpack=3400 unet/model.onnx=2 unet/model.onnx_data=3400
    text_encoder/pytorch_model.bin=490 text_encoder/pytorch_model.fp16.bin=245 text_encoder/model.onnx=490
    vae/diffusion_pytorch_model.safetensors=330 vae_decoder/model.onnx=200 vae_encoder/model.onnx=130""")
LOOSE = {"v1-5.safetensors", "offset-lora_1.0.safetensors"}
GRAPHS = listing("""config.json voices/af.bin onnx/model.onnx=2 onnx/model.onnx_data=2000 onnx/model.onnx_data_1=900
    onnx/model_q4.onnx=400 onnx/model_q4f16.onnx=300 onnx/model_O2.onnx=2 onnx/embed_tokens.onnx=90""")
QUANTS = listing(
    """README.md imatrix_data.gguf mmproj-F16.gguf=800 mmproj-BF16.gguf=800 mmproj-F32.gguf=1600 M-8B-Q4_K.gguf=4000
    M-8B-Q4_K_M.gguf=4900 M-8B-Q4_K_S.gguf=4700 M-8B-IQ4_XS.gguf=4400 M-8B-UD-Q4_K_XL.gguf=5100 M-8B.q4_0.gguf=4600
    M-8B-Q4_0_4_4.gguf=4600 M-8B-Q2_K.gguf=3000 M-8B-UD-Q2_K.gguf=3100
    M-8B-Q6_K.gguf.part1of2=3300 M-8B-Q6_K.gguf.part2of2=3300"""
    + shards("Q8_0/M-8B-Q8_0-{}.gguf", 2, 4300)
    + shards("BF16/M-8B-{}.gguf", 2, 8000)
)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        (GPT2, {"weights": "auto"}, "model.safetensors"),
        (GPT2, {"weights": "PyTorch"}, "pytorch_model.bin"),
        (GPT2, {"weights": "onnx"}, "onnx/decoder_model.onnx onnx/decoder_with_past_model.onnx"),
        (SENTENCES, {"weights": "safetensors"}, "model.safetensors 2_Dense/pytorch_model.bin"),
        (SENTENCES, {"weights": "onnx"}, "onnx/model.onnx 2_Dense/pytorch_model.bin"),
        (SENTENCES, {"weights": "onnx", "variant": "O4"}, "onnx/model_O4.onnx 2_Dense/pytorch_model.bin"),
        (GRAPHS, {"weights": "onnx"}, "onnx/model.onnx onnx/model.onnx_data onnx/model.onnx_data_1 EMBED"),
        (GRAPHS, {"variant": "q4"}, "onnx/model_q4.onnx EMBED"),
        (GRAPHS, {"variant": "O2"}, "onnx/model_O2.onnx onnx/model.onnx_data onnx/model.onnx_data_1 EMBED"),
    ],
)
def test_one_copy_is_kept(sizes, options, expected):
    assert large(sizes, **options) == set(expected.replace("EMBED", "onnx/embed_tokens.onnx").split())
    assert {path for path in dropped(sizes, **options) if path.endswith((".json", ".txt"))} == set()


def test_each_component_of_a_pipeline_decides_for_itself():
    vae = "vae/diffusion_pytorch_model.safetensors"
    assert large(DIFFUSION, weights="auto") - LOOSE == {
        "unet/diffusion_pytorch_model.safetensors",
        "text_encoder/pytorch_model.bin",
        vae,
    }
    assert large(DIFFUSION, variant="fp16") - LOOSE == {
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "text_encoder/pytorch_model.fp16.bin",
        vae,
    }
    assert large(DIFFUSION, weights="onnx") == LOOSE | {path for path in DIFFUSION if ".onnx" in path}
    lacking, loose = select(Selection(variant="fp16"), DIFFUSION).warnings
    assert "vae/" in lacking
    assert "v1-5.safetensors" in loose


@pytest.mark.parametrize(
    ("kept", "redundant"),
    [
        (
            "model.safetensors.index.json" + shards("model-{}.safetensors", 3, 5000),
            "consolidated.safetensors=15000 pytorch_model.bin.index.json" + shards("pytorch_model-{}.bin", 2, 7500),
        ),
        (
            "model.safetensors.index.json" + shards("model_{}.safetensors", 2, 7000),
            "pytorch_model.bin.index.json" + shards("pytorch_model_{}.bin", 2, 7000),
        ),
        (
            "model.safetensors.index.json original/config.json model-00000-of-00001.safetensors=9 "
            "model-00001-of-00001.safetensors=9",
            "original/model.safetensors=18 metal/model.bin=18",
        ),
        (
            "model.safetensors=3000",
            "model.safetensors.index.fp32.json" + shards("model.fp32-{}.safetensors", 2, 3000),
        ),
        ("model.safetensors=5000", "gemma-2b.gguf=10000"),
        ("adapter_model.safetensors=80 training_args.bin optimizer.pt=160", "adapter_model.bin=80"),
        ("open_clip_model.safetensors=600 pytorch_model.bin=600", "open_clip_pytorch_model.bin=600"),
        ("model.safetensors=900 adapter.deu.safetensors=9 adapter.fra.bin=9", "adapter.deu.bin=9"),
        ("pytorch_model.bin=2200 colbert_linear.pt=2 sparse_linear.pt", "onnx/model.onnx onnx/model.onnx_data=2200"),
    ],
)
def test_auto_drops_exactly_the_duplicates(kept, redundant):
    sizes = listing(f"config.json {kept} {redundant}")
    assert dropped(sizes, weights="auto") == set(listing(redundant))
    assert auto_saving(sizes) == sum(listing(redundant).values())


@pytest.mark.parametrize(
    "names",
    [
        "kokoro-v1_0.pth=327 voices/af.pt voices/af.bin",
        "model.safetensors=900 campplus.onnx=28 speech_tokenizer_v1.onnx=500 flow.pt=400 spk2info.pt",
        "adapter_model.safetensors=80 pytorch_model.bin=900",
        "model.safetensors=900 diffusion_pytorch_model.bin=900",
        "pytorch_model.safetensors=900 pytorch_model.bin=900",
        "consolidated.safetensors=900 params.json",
        "original/consolidated.00.pth=900 original/consolidated.01.pth=900",
        "unet/diffusion_pytorch_model.fp16.safetensors=9 unet/diffusion_pytorch_model.bf16.safetensors=9",
        "tf_model.h5=400 flax_model.msgpack=400",
        "model.safetensors.index.json layers-0.safetensors=9 layers-1.safetensors=9",
        "head.safetensors=2 head.pt=900",
        "model.safetensors=2 big-Q4_0.gguf=4000",
        "model.safetensors=90 checkpoint-500/pytorch_model.bin=90",
        "en/amy/low/amy-low.onnx=60 en/amy/low/amy-low.onnx.json en/amy/high/amy-high.onnx=110",
    ],
)
def test_auto_keeps_whatever_has_no_certain_twin(names):
    assert dropped(listing(names), weights="auto") == set()
    assert auto_saving(listing(names)) == 0


@pytest.mark.parametrize(
    "rival",
    [
        "model.safetensors.index.json model-00001-of-00002.safetensors=450",
        shards("model-{}.safetensors", 2, 450),
        "model.fp16.safetensors=450",
    ],
)
@pytest.mark.parametrize("weights", ["auto", "safetensors"])
def test_a_copy_that_would_not_load_displaces_nothing(rival, weights):
    assert "pytorch_model.bin" in chosen(listing(f"pytorch_model.bin=900 {rival}"), weights=weights)


def test_the_original_checkpoint_goes_unless_it_is_the_format_asked_for():
    assert dropped(LLAMA, weights="auto") == {"original/consolidated.00.pth"}
    assert dropped(LLAMA, weights="pytorch") == set()


def test_what_is_absent_is_answered_with_what_there_is():
    assert "only pytorch (16.0 GB), safetensors (16.0 GB)" in refusal(LLAMA, weights="onnx").message
    assert "fp16 in safetensors (1.7 GB)" in refusal(DIFFUSION, variant="bf16").message
    assert "--weights onnx" in refusal(SENTENCES, variant="o4").hint
    assert "only safetensors" in refusal(listing("model.safetensors training_args.bin"), weights="pytorch").message
    assert "Q4_K_M (4.9 GB)" in refusal(QUANTS, quant="Q5_K_M").message
    assert "no quant F16" in refusal(QUANTS, quant="F16").message
    assert "GGUF" in refusal(LLAMA, quant="Q4_0").message
    assert "auto" in refusal(LLAMA, weights="tensorflow").hint
    assert "--weights" in refusal(QUANTS, quant="Q4_0", weights="onnx").message


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q4_k_m", "M-8B-Q4_K_M.gguf"),
        ("Q4_K", "M-8B-Q4_K.gguf"),
        ("Q4_0", "M-8B.q4_0.gguf"),
        ("Q4_K_XL", "M-8B-UD-Q4_K_XL.gguf"),
        ("Q2_K", "M-8B-Q2_K.gguf"),
        ("ud-q2_k", "M-8B-UD-Q2_K.gguf"),
        ("M-8B-IQ4_XS.gguf", "M-8B-IQ4_XS.gguf"),
        ("Q6_K", "M-8B-Q6_K.gguf.part1of2 M-8B-Q6_K.gguf.part2of2"),
        ("Q8_0", shards("Q8_0/M-8B-Q8_0-{}.gguf", 2, 1)),
    ],
)
def test_a_quant_comes_with_its_splits_and_one_projector(quant, expected):
    assert chosen(QUANTS, quant=quant) == {"README.md", "imatrix_data.gguf", "mmproj-BF16.gguf", *listing(expected)}


def test_a_quant_may_be_named_by_its_folder_alone():
    assert large(QUANTS, quant="bf16") == {"mmproj-BF16.gguf", *listing(shards("BF16/M-8B-{}.gguf", 2, 1))}


def test_a_quant_keeps_helper_models_and_drops_the_source_weights():
    sizes = listing("""tts-Q4_0.gguf=900 tts-Q8_0.gguf=1700 vocoder-f16.gguf=130 vocoder-f32.gguf=260
        model.safetensors=3200 vae/ae.safetensors=300""")
    assert chosen(sizes, quant="Q4_0") == {"tts-Q4_0.gguf", "vocoder-f16.gguf", "vae/ae.safetensors"}


def test_a_quant_adds_to_named_files():
    assert chosen(QUANTS, quant="Q4_K", files=("README.md",)) >= {"README.md", "M-8B-Q4_K.gguf"}


def test_without_a_quant_all_are_kept_with_a_warning():
    selected = select(Selection(weights="gguf"), QUANTS)
    assert selected.paths == list(QUANTS)
    assert "REPO:QUANT" in selected.warnings[0]


EVERYTHING = GPT2 | SENTENCES | LLAMA | DIFFUSION | GRAPHS | QUANTS


@settings(derandomize=True, max_examples=200)
@given(st.sets(st.sampled_from(sorted(EVERYTHING)), min_size=1, max_size=30))
def test_auto_leaves_something_and_is_stable(names):
    sizes = {name: EVERYTHING[name] for name in sorted(names)}
    kept = {name: sizes[name] for name in chosen(sizes, weights="auto")}
    assert kept
    assert auto_saving(kept) == 0
    assert auto_saving(sizes) == sum(sizes.values()) - sum(kept.values())


@pytest.mark.parametrize(
    ("quant", "projector"),
    [("Q4_K_M", "mmproj-Q8_0.gguf"), ("F16", "mmproj-BF16.gguf"), ("Q6_K", "Q6_K/mmproj-F32.gguf")],
)
def test_the_projector_is_the_one_that_llama_cpp_loads(quant, projector):
    sizes = listing("""m-Q4_K_M.gguf=9 m-F16.gguf=30 Q6_K/m-Q6_K.gguf=12 Q6_K/mmproj-F32.gguf
        mmproj-F16.gguf mmproj-BF16.gguf mmproj-Q8_0.gguf other/mmproj-Q4_0.gguf""")
    assert {path for path in chosen(sizes, quant=quant) if "mmproj" in path} == {projector}


@pytest.mark.parametrize("head", ["mtp-", "eagle3-", "dflash-", "dspark-"])
def test_a_draft_head_is_never_taken_for_the_model(head):
    sizes = listing(f"M-MTP-UD-Q4_K_XL.gguf=90 {head}M-Q4_K_XL.gguf=3 {head}M-Q8_0.gguf=5")
    assert "M-MTP-UD-Q4_K_XL.gguf" in chosen(sizes, quant="Q4_K_XL")
    with pytest.raises(UsageError, match="no quant Q8_0"):
        chosen(sizes, quant="Q8_0")
