"""SDXL's VAE in fp16: numstab's fix beside the usual ways out, on larger pictures than the search saw.

All of it is run by plain diffusers, from fp32. Give it your own pictures to use in place of the drawn ones.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from support.timing import print_table
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import numstab_core as ns

MODEL = "stabilityai/sdxl-vae"
SIDE = 512


class SumsInFp32(TorchFunctionMode):
    """Convolutions as a GPU does them, which on a CPU without fp16 arithmetic is also far quicker."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (F.conv2d, F.linear, F.scaled_dot_product_attention):
            return function(*args, **kwargs or {})
        wide = [value.float() if torch.is_tensor(value) else value for value in args]
        return function(*wide, **kwargs or {}).to(args[0].dtype)


def drawn_pictures():
    """They share nothing with the built-in ones."""
    random = np.random.default_rng(29)
    shapes = Image.new("RGB", (SIDE, SIDE), "cyan")
    for _ in range(60):
        colour = tuple(random.integers(256, size=3).tolist())
        ImageDraw.Draw(shapes).circle(random.integers(SIDE, size=2).tolist(), int(random.integers(8, 70)), colour)
    ramps = Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)
    return [shapes, shapes.filter(ImageFilter.GaussianBlur(9)).rotate(90), Image.merge("RGB", ramps)]


@torch.no_grad()
def round_trips(vae, pictures):
    with SumsInFp32():
        return torch.cat([vae(pixels.to(vae.dtype)).sample.float() for pixels in pictures])


def size(vae):
    return sum(weight.nbytes for weight in vae.parameters())


def main(files):
    pictures = [Image.open(file).convert("RGB") for file in files] or drawn_pictures()
    pixels = [
        torch.tensor(np.array(ImageOps.fit(each, (SIDE, SIDE)))).permute(2, 0, 1)[None] / 127.5 - 1 for each in pictures
    ]
    original = AutoencoderKL.from_pretrained(MODEL)
    start = time.perf_counter()
    expected = round_trips(original, pixels)
    one_pass = (time.perf_counter() - start) / len(pixels)

    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        plan = ns.plan(MODEL)
        seconds = time.perf_counter() - start
        print(plan, ns.convert(MODEL, Path(scratch, "fixed"), plan=plan), sep="\n")
        ways = {
            "a plain cast to fp16": AutoencoderKL.from_pretrained(MODEL, dtype=torch.float16),
            "bf16": AutoencoderKL.from_pretrained(MODEL, dtype=torch.bfloat16),
            "force_upcast: fp16 weights, run in fp32": AutoencoderKL.from_pretrained(
                MODEL, dtype=torch.float16
            ).float(),
            "numstab's folder, in fp16": AutoencoderKL.from_pretrained(Path(scratch, "fixed"), dtype=torch.float16),
        }
        rows = []
        for name, vae in ways.items():
            given = round_trips(vae, pixels)
            psnr = 10 * (4 / (given.clamp(-1, 1) - expected.clamp(-1, 1)).square().mean((1, 2, 3))).log10()
            sqnr = 10 * (expected.square().mean((1, 2, 3)) / (given - expected).square().mean((1, 2, 3))).log10()
            rows.append((name, f"{size(vae) / size(original):.0%}", f"{psnr.min():.1f}", f"{sqnr.min():.1f}"))
    print_table(
        f"{MODEL}, the worst of {len(pixels)} pictures", ("how", "bytes in memory", "PSNR, dB", "SQNR, dB"), rows
    )
    print(f"\nThe plan took {seconds:.0f} s, which is {seconds / one_pass:.0f} round trips at {SIDE} pixels.")


if __name__ == "__main__":
    main(sys.argv[1:])
