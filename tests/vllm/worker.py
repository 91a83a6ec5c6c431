"""The process in which vLLM runs. `make test-vllm` installs it in the folder that NUMSTAB_VLLM names."""

import os
import sys
import traceback

import torch


class RefusedError(Exception):
    """vLLM did not load a folder. Its own errors cannot all be sent to another process."""


def start(cache):
    """Let vLLM's GPU wheel be imported on a CPU."""
    sys.path.insert(0, os.environ["NUMSTAB_VLLM"])
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(cache), "HF_HUB_OFFLINE": "1"}
    # vLLM imports torchvision, whose own ops do not load beside a CPU build of torch. Their names are enough.
    if not torch.version.cuda:
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def formats_in(folder):
    from tests.vllm import loading

    try:
        return loading.formats_of(loading.load(folder))
    except Exception:
        raise RefusedError(traceback.format_exc()) from None
