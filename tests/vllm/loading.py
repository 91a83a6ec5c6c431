"""Loads a folder with vLLM's own model classes and loader, as far as a CPU can: no kernel is chosen or run."""

import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

LAYERS = "vllm.model_executor.layers"
SCHEMES = f"{LAYERS}.quantization.compressed_tensors.schemes.compressed_tensors"
EXPERTS = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
KERNEL_CHOICES = [
    f"{SCHEMES}_wNa16.choose_mp_linear_kernel",
    f"{SCHEMES}_wNa8.choose_mp_linear_kernel",
    f"{SCHEMES}_w8a8_int8.init_int8_linear_kernel",
    f"{SCHEMES}_w8a8_fp8.init_fp8_linear_kernel",
    f"{SCHEMES}_w8a16_fp8.init_wfp8_a16_linear_kernel",
    f"{SCHEMES}_w4a4_nvfp4.init_nvfp4_linear_kernel",
    f"{SCHEMES}_w4a4_mxfp4.init_mxfp4_linear_kernel",
]


def load(folder):
    """vLLM's model. Raises if a tensor of the folder has no place in it, or if one of its own is not filled."""
    with _without_kernels():
        model_config = ModelConfig(str(folder), dtype="bfloat16", max_model_len=32, skip_tokenizer_init=True)
        config = VllmConfig(model_config=model_config, compilation_config=CompilationConfig(mode=0))
        with set_current_vllm_config(config), _process_groups(), set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(config)
            loader = DefaultModelLoader(config.load_config)
            loader.enable_weights_track = True
            loader.load_weights(model, model_config)
    return model


def formats_of(model):
    """The formats of the weights and of the inputs that vLLM gave each quantised layer, by its name there."""
    formats = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and hasattr(layer, "scheme"):
            scheme = layer.quant_config.get_scheme_dict(layer, layer.prefix)
            formats[name] = (_format_name(scheme["weights"]), _format_name(scheme["input_activations"]))
        elif isinstance(layer, RoutedExperts) and hasattr(layer.quant_method, "weight_quant"):
            method = layer.quant_method
            formats[name] = (_format_name(method.weight_quant), _format_name(method.input_quant))
    return formats


def _format_name(arguments):
    """Such as int4:group64, float8:token or float8:block128x128."""
    if arguments is None:
        return None
    size = arguments.group_size or "x".join(map(str, arguments.block_structure or ()))
    return f"{arguments.type}{arguments.num_bits}:{arguments.strategy}{size}{'' if arguments.symmetric else ':asym'}"


@contextmanager
def _without_kernels():
    """Stand in for each choice of a kernel. Experts are laid out as for Marlin, the usual kernel on a GPU."""
    with ExitStack() as stack:
        for choice in KERNEL_CHOICES:
            stack.enter_context(mock.patch(choice, return_value=mock.MagicMock(__name__="Kernel")))
        marlin = (WNA16MoEBackend.MARLIN, None)
        stack.enter_context(mock.patch(f"{EXPERTS}_wna16.select_wna16_moe_backend", return_value=marlin))
        stack.enter_context(mock.patch.object(CpuPlatform, "check_and_update_config"))  # it asks for Triton
        stack.enter_context(mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()))
        yield


@contextmanager
def _process_groups():
    """Groups of this process alone. Which ones vLLM makes depends on the model."""
    with tempfile.TemporaryDirectory() as folder:
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            parallel_state.initialize_model_parallel()
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
