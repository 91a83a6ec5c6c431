"""SDXL's VAE in fp16: numstab's fix beside the usual ways out, on larger pictures than the search saw.

Plain diffusers encodes and decodes each picture. Give files as arguments to use them in place of the drawn ones.
"""

import sys
import tempfile
import time
from functools import partial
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
def round_trips(vae, pictures, given_in=None):
    """`given_in` is the type in which a pipeline hands the VAE its pixels, if that is not the VAE's own."""
    with SumsInFp32():
        return torch.cat([vae(pixels.to(given_in or vae.dtype).to(vae.dtype)).sample.float() for pixels in pictures])


def size(vae):
    return sum(weight.nbytes for weight in vae.parameters())


def main(files):
    names = [Path(file).name for file in files] or ["discs", "blurred discs", "ramps"]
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
        in_fp16 = partial(AutoencoderKL.from_pretrained, dtype=torch.float16)
        ways = {
            "a plain cast to fp16": (in_fp16(MODEL), None),
            "bf16": (AutoencoderKL.from_pretrained(MODEL, dtype=torch.bfloat16), None),
            "force_upcast: fp16 weights and pixels, run in fp32": (in_fp16(MODEL).float(), torch.float16),
            "numstab's folder, in fp16": (in_fp16(Path(scratch, "fixed")), None),
        }
        rows = []
        for name, (vae, given_in) in ways.items():
            errors = round_trips(vae, pixels, given_in).clamp(-1, 1) - expected.clamp(-1, 1)
            psnrs = 10 * (4 / errors.square().mean((1, 2, 3))).log10()
            rows.append((name, f"{size(vae) / size(original):.0%}", *(f"{psnr:.1f}" for psnr in psnrs)))
    print_table(f"{MODEL}: PSNR in dB against fp32, encoded and decoded", ("how", "bytes in memory", *names), rows)
    print(f"\nThe plan took {seconds:.0f} s, which is {seconds / one_pass:.0f} round trips at {SIDE} pixels.")


if __name__ == "__main__":
    main(sys.argv[1:])
