"""Tiny models that take pictures with text, saved with their processors' files. Nothing here imports numstab."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = [
    *("<pad>", "<s>", "<image>", "</s>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<boi>", "<eoi>"),
]
TOKENS = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
ID = {token: index for index, token in enumerate(TOKENS)}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
ENDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}  # CLIP takes an end token of 2 for an old config
TEXT = LAYERS | ENDS | {"vocab_size": len(TOKENS), "max_position_embeddings": 512, "initializer_range": 0.2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
VISION = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
QWEN_TEXT = DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"depth": 1, "num_heads": 2, "patch_size": 8, "hidden_size": 32, "initializer_range": 0.2}
QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8, "min_pixels": 256, "max_pixels": 4096}
_PAD = "<|image_pad|>"
QWEN_PICTURE = f"<|vision_start|>{_PAD}<|vision_end|>"
TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}


def _qwen(name, **vision):
    config = {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION | vision, **QWEN_IDS}
    return f"{name}ForConditionalGeneration", config, QWEN_PIXELS, {}, QWEN_PICTURE


def _smol(name):
    config = {"text_config": DECODER, "vision_config": VISION, "image_token_id": ID["<image>"], "pad_token_id": 0}
    pixels = TILES | {"image_processor_type": f"{name}ImageProcessor"}
    return f"{name}ForConditionalGeneration", config, pixels, {"image_seq_len": 4}, "<image>"


def _two_towers(name, pixels):
    config = {"text_config": TEXT | {"max_position_embeddings": 48}, "vision_config": VISION}
    return f"{name}Model", config, pixels | {"image_processor_type": f"{name}ImageProcessor"}, {}, None


# The class, its config, the settings of its image processor and its processor, and a picture in its template.
FAMILIES = {
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER,
            "vision_config": VISION,
            "image_token_index": ID["<image>"],
            "vision_feature_layer": -1,
        },
        CROPPED | {"image_processor_type": "CLIPImageProcessor"},
        {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        "<image>",
    ),
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen2_vl": _qwen("Qwen2VL", embed_dim=32),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", out_hidden_size=32, intermediate_size=48, fullatt_block_indexes=[0]),
    "qwen3_vl": _qwen(
        "Qwen3VL", out_hidden_size=32, intermediate_size=48, deepstack_visual_indexes=[0], num_position_embeddings=16
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": DECODER,
            "vision_config": VISION | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": ID["<image>"],
        },
        SQUARE | {"image_processor_type": "Gemma3ImageProcessor"},
        {"image_seq_length": 4},
        "<boi>",
    ),
    "clip": _two_towers("CLIP", CROPPED),
    "siglip": _two_towers("Siglip", SQUARE),
}
MATCHING = ("clip", "siglip")
CHATTING = tuple(family for family in FAMILIES if family not in MATCHING)


def template_with(picture):
    """A chat template that reads only lists of parts, as LLaVA's does."""
    return (
        "<s>{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{% if part.type == 'image' %}" + picture + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def tokenizer_of(family):
    """A token for each byte."""
    backend = Tokenizer(models.BPE(ID, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    layout = "<s> $A </s>" if family in MATCHING else "<s> $A"
    backend.post_processor = processors.TemplateProcessing(layout, special_tokens=[("<s>", 1), ("</s>", 3)])
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"} if family == "gemma3" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def saved(folder, family, change=None, seed=0):
    """The model, which is also in `folder` with all that prepares its inputs."""
    name, settings, pixels, joint, picture = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)))).eval().requires_grad_(False)
    if family == "gemma3":  # whose projector starts as zeros
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(0, 0.2)
    if change:
        change(model)
    model.save_pretrained(folder)
    tokenizer_of(family).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(joint))
    if picture:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template_with(picture)}))
    return model


def photo(seed, size=(48, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def photos_in(folder, count):
    """Pictures that are also in `folder`, as 0.png and so on."""
    folder.mkdir(exist_ok=True)
    for seed in range(count):
        photo(seed).save(folder / f"{seed}.png")
    return [photo(seed) for seed in range(count)]


def chat_batch(folder, family, parts):
    """What transformers makes of one turn of the user's, whose `parts` are texts and pictures."""
    pictures = [part for part in parts if not isinstance(part, str)]
    if not family.startswith("qwen"):
        # SmolVLM's own processor needs torchvision, and lays pictures out as Idefics3's does.
        kind = transformers.Idefics3Processor if family == "smolvlm" else transformers.AutoProcessor
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(kind.from_pretrained(folder).apply_chat_template([{"role": "user", "content": content}], **options))
    # So does Qwen's, which gives a token to each square of four patches.
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    counts = iter((pixels["image_grid_thw"].prod(1) // 4).tolist())
    spelled = (p if isinstance(p, str) else QWEN_PICTURE.replace(_PAD, _PAD * next(counts)) for p in parts)
    text = tokenizer_of(family)(
        f"<s>user:{''.join(spelled)}</s>assistant:", add_special_tokens=False, return_tensors="pt"
    )
    return {**text, **pixels, "mm_token_type_ids": (text["input_ids"] == ID[_PAD]).long()}
