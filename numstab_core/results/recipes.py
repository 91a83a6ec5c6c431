"""The ways a model can be run, named here so that forms and options need not load torch."""

RECIPES = {
    "cast": "model.to(dtype): every weight, buffer and input is cast",
    "autocast": "torch.autocast: weights stay in fp32, and CUDA's rules pick each op's type",
    "load": "from_pretrained(dtype=...): a cast, except for what the model's class keeps in fp32",
}
MODEL_FORMATS = ("fp16", "bf16")
