"""Each listing is written with a + before the files that should be chosen."""

import pytest

from numstab_core.files.sources.variants import choose

LISTINGS = {
    "transformers": """+model.safetensors pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model.onnx
        config.json vocab.txt training_args.bin README.md .gitattributes onnx/model.onnx onnx/model.onnx_data
        openvino/openvino_model.bin coreml/fill-mask/m.mlpackage/Data/weights/weight.bin""",
    "no safetensors": "+pytorch_model.bin tf_model.h5 flax_model.msgpack model.onnx",
    "shards": """+model-00001-of-00002.safetensors +model-00002-of-00002.safetensors +model.safetensors.index.json
        pytorch_model-00001-of-00002.bin pytorch_model-00002-of-00002.bin pytorch_model.bin.index.json
        consolidated.safetensors original/consolidated.00.pth""",
    "diffusers with a LoRA": """model_index.json +offset_lora.safetensors +text_encoder/model.safetensors
        text_encoder/model.fp16.safetensors text_encoder/pytorch_model.bin +unet/diffusion_pytorch_model.safetensors
        unet/diffusion_pytorch_model.fp16.safetensors unet/diffusion_pytorch_model.non_ema.safetensors
        unet/diffusion_pytorch_model.bin unet/diffusion_flax_model.msgpack unet/model.onnx unet/model.onnx_data
        unet/openvino_model.bin +vae/diffusion_pytorch_model.fp16.safetensors vae/diffusion_pytorch_model.fp16.bin""",
    "sharded variants": """+a/model.fp16-00001-of-00001.safetensors +a/model.safetensors.index.fp16.json
        +b/model.safetensors b/model-00001-of-00001.fp16.safetensors b/model.safetensors.fp16.index.json""",
    "full precision first": "+pytorch_model.bin pytorch_model.fp16.bin model.fp16.safetensors",
    "sentence-transformers": "+model.safetensors 1_Pooling/config.json +2_Dense/pytorch_model.bin",
    "only ONNX": """+onnx/model.onnx +onnx/model.onnx_data +onnx/model.onnx_data_1 onnx/model_fp16.onnx
        onnx/model_fp16.onnx_data onnx/model_q4f16.onnx onnx/model_quantized.onnx +onnx/encoder_model.onnx""",
    "only GGUF": "+m-f16.gguf m-Q8_0.gguf m-Q4_K_M.gguf +mmproj-f16.gguf",
    "a final model": "+adapter_model.safetensors adapter_model.bin checkpoint-5/adapter_model.safetensors",
    "no final model": "training_args.bin +checkpoint-5/model.safetensors +checkpoint-9/model.safetensors",
    "no convention": "+model.pt +model.h5 +out.pt +out_fp16.pt +out.npy +model.npz loss.csv",
    "ranks": "+.metadata +__0_0.distcp .cache/a.pt",
    "Keras shards": "+m.weights.json +m_00000.weights.h5 +m_00001.weights.h5",
}


@pytest.mark.parametrize("kind", LISTINGS)
def test_one_variant_of_each_model_is_chosen(kind):
    names = LISTINGS[kind].split()
    assert choose(name.lstrip("+") for name in names).chosen == sorted(name[1:] for name in names if name[0] == "+")


def test_copies_are_told_from_earlier_checkpoints():
    choice = choose(["model.safetensors", "model.onnx", "model.onnx.data", "onnx/x.onnx", "checkpoint-5/model.pt"])
    assert choice.copies == ["model.onnx", "model.onnx.data", "onnx/x.onnx"]
    assert choice.earlier == ["checkpoint-5/model.pt"]
