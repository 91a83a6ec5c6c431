"""Tiny random models of diffusers, and faults to plant in them."""

import string

import diffusers
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding

TEXT_WIDTH = 16


def vae(latent_channels=4, **settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "latent_channels": latent_channels, "norm_num_groups": 4, "sample_size": 32}
    return diffusers.AutoencoderKL(**blocks, **sizes | settings).eval()


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        **{"cross_attention_dim": TEXT_WIDTH} | settings,
    ).eval()


def plain_unet():
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 16}
    return diffusers.UNet2DModel(**blocks, **sizes).eval()


def flux_transformer():
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 4, 8),
    ).eval()


def dit_transformer():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_embeds_ada_norm": 1000}
    return diffusers.DiTTransformer2DModel(sample_size=16, in_channels=4, out_channels=8, **sizes).eval()


def tokenizer():
    letters = [letter + end for letter in string.ascii_lowercase + "," for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16)


def text_encoder(model_class=transformers.CLIPTextModel):
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    tokens = {"vocab_size": 56, "bos_token_id": 54, "eos_token_id": 55, "pad_token_id": 55}
    return model_class(transformers.CLIPTextConfig(**sizes, **tokens, projection_dim=TEXT_WIDTH)).eval()


def stable_diffusion(scheduler=None):
    scheduler = scheduler or diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae(scaling_factor=1.0), text_encoder(), tokenizer(), unet(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    denoiser = unet(cross_attention_dim=2 * TEXT_WIDTH, projection_class_embeddings_input_dim=48 + TEXT_WIDTH, **added)
    encoders = text_encoder(), text_encoder(transformers.CLIPTextModelWithProjection)
    scheduler = diffusers.EulerAncestralDiscreteScheduler(beta_start=0.00085, beta_end=0.012)
    return diffusers.StableDiffusionXLPipeline(vae(), *encoders, tokenizer(), tokenizer(), denoiser, scheduler)


def flux():
    config = transformers.T5Config(vocab_size=56, d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae(shift_factor=0.1, scaling_factor=1.5),
        text_encoder(),
        tokenizer(),
        transformers.T5EncoderModel(config).eval(),
        tokenizer(),
        flux_transformer(),
    )


def dit():
    return diffusers.DiTPipeline(dit_transformer(), vae(), diffusers.DDIMScheduler())


def ddim():
    return diffusers.DDIMPipeline(plain_unet(), diffusers.DDIMScheduler())


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


@torch.no_grad()
def plant_large_stream(half, factor):
    """Multiply all that makes up the last residual stream of a VAE's encoder or decoder. A norm undoes that."""
    writers = [half.up_blocks[-1]] if hasattr(half, "up_blocks") else [half.down_blocks[-1], half.mid_block]
    for name, weight in (named for block in writers for named in block.named_parameters()):
        if any(layer in name for layer in ("conv_shortcut", "conv2", "to_out")):
            weight *= factor


@torch.no_grad()
def plant_overflow_at(denoiser, timestep, peak=2e5):
    """Have one unit of a UNet's time embedding fire at one timestep only, and reach `peak` in the first block."""
    settings = {"flip_sin_to_cos": denoiser.time_proj.flip_sin_to_cos}
    settings["downscale_freq_shift"] = denoiser.time_proj.downscale_freq_shift
    features = get_timestep_embedding(torch.tensor([timestep]), denoiser.time_proj.num_channels, **settings)[0]
    first, second = denoiser.time_embedding.linear_1, denoiser.time_embedding.linear_2
    first.weight[0] = 200 * features
    first.bias[0] = 20 - 200 * features.square().sum()
    second.weight[:, 0] = 0
    second.weight[0] = 0
    second.weight[0, 0], second.bias[0] = 1, 0
    for name, module in denoiser.named_modules():
        if name.endswith("time_emb_proj"):
            module.weight[:, 0] = 0
    denoiser.down_blocks[0].resnets[0].time_emb_proj.weight[:, 0] = torch.linspace(-1, 1, 8) * peak / 20
