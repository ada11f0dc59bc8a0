"""Writes fixtures/quantised.npz: small modules as each tool packs them, with the values that the same tool gives back.

It needs torch and transformers, and the sources of autoawq, auto-gptq, compressed-tensors and nvidia-modelopt on the
path. `pip install --no-deps --target` is enough for the first two.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

OUTPUTS, INPUTS = 32, 128


def inner_module(name):
    """Imports a module without its packages' `__init__`, which want a GPU or an older transformers."""
    top, *inner, _ = name.split(".")
    folder = Path(importlib.util.find_spec(top).origin).parent if top not in sys.modules else None
    for depth in range(len(inner) + 1):
        if (package := ".".join([top, *inner[:depth]])) not in sys.modules:
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(Path(folder or sys.modules[top].__path__[0], *inner[:depth]))]
    return importlib.import_module(name)


def linear_on_a_grid(bits, groups, zeros, dtype=torch.float16):
    """A module whose weights the scales and zero points hold; and those two, as [outputs, groups]."""
    scales = (torch.rand(zeros.shape) * 0.01 + 0.005).to(dtype)
    linear = torch.nn.Linear(len(groups), OUTPUTS, bias=False)
    linear.weight.data = (torch.randint(2**bits, linear.weight.shape) - zeros[:, groups]) * scales[:, groups].float()
    return linear.to(dtype), scales, zeros


def gptq(bits, group_size, sym=False, desc_act=False, inputs=INPUTS):
    layer = inner_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group_size, inputs, OUTPUTS, True
    )
    groups = layer.g_idx[torch.randperm(inputs)] if desc_act else layer.g_idx
    zeros = torch.randint(1, 2**bits, layer.scales.T.shape)
    layer.pack(
        *linear_on_a_grid(bits, groups.long(), torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros), groups
    )
    tensors = {name: x.clone() for name, x in layer.state_dict().items()}
    layer.scales, layer.autogptq_cuda_available = layer.scales.float(), False
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config, tensors, layer(torch.eye(inputs)).T


def awq(group_size):
    from transformers import AwqConfig

    packing = inner_module("awq.utils.packing_utils")
    zeros = torch.randint(16, (OUTPUTS, INPUTS // group_size))
    linear, scales, zeros = linear_on_a_grid(4, torch.arange(INPUTS) // group_size, zeros)
    kind = inner_module("awq.modules.linear.gemm").WQLinear_GEMM
    layer = kind.from_linear(linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    values = packing.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size)
    return AwqConfig(4, group_size).to_dict(), layer.state_dict(), values.T


def compressed(format, dtype, **weights):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor

    scheme = q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**weights), format=format)
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False, dtype=dtype)
    q.initialize_module_for_quantization(linear, scheme)
    state = {name: x.detach().clone() for name, x in linear.state_dict().items()}
    state["weight"] = torch.randn(OUTPUTS, INPUTS).to(dtype)
    scales = (torch.rand(state["weight_scale"].shape) + 1) * {4: 0.2, 8: 0.015}[weights["num_bits"]]
    if "weight_global_scale" in state:
        state["weight_global_scale"] = torch.tensor([700.0])
        scales = (scales * 700).to(torch.float8_e4m3fn)
    state["weight_scale"] = (scales.log2().round().exp2() if format.startswith("mx") else scales).to(dtype)
    zeros = state.pop("weight_zero_point", None)
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, zeros.shape).to(zeros.dtype)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    wide = {name: x.float() if x.dtype == dtype else x for name, x in tensors.items()}
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    return config.model_dump(mode="json"), tensors, compressor.decompress(wide, scheme)["weight"]


def fp8(block, scales):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = (torch.randn(OUTPUTS, INPUTS) * torch.logspace(-3, 2, INPUTS)).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    tensors = {"weight": weight, "weight_scale_inv": scales}
    return FineGrainedFP8Config(weight_block_size=block).to_dict(), tensors, values


def fp4_experts():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = torch.randint(-128, 128, (OUTPUTS, INPUTS // 2), dtype=torch.int8)
    scales = torch.randint(120, 126, (OUTPUTS, INPUTS // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    config = FineGrainedFP8Config(scale_fmt="ue8m0", expert_dtype="fp4").to_dict()
    return (
        config,
        {"weight": weight, "scale": scales},
        Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32),
    )


def mxfp4():
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 126, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return Mxfp4Config().to_dict(), {"weight_blocks": blocks, "weight_scales": scales}, values


def modelopt(algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, details = torch.randn(OUTPUTS, INPUTS), {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    if algorithm == "NVFP4":
        packed, scales, factor = NVFP4QTensor.quantize(weight, 16)
        values = packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
        tensors = {"weight_scale": scales, "weight_scale_2": factor}
    else:
        packed, scales = FP8QTensor.quantize(weight)
        values, tensors = packed.dequantize(torch.float32, scale=scales), {"weight_scale": scales}
    config = convert_hf_quant_config_format({"producer": {"name": "modelopt"}, "quantization": details})
    return config, {"weight": packed._quantized_data, "input_scale": torch.tensor(0.1), **tensors}, values


def cases():
    """By a name that ends with the format in which lanec keeps it."""
    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    int4, int8, floats = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
    fp4 = {"num_bits": 4, "type": "float"}
    return {
        "gptq uint4_g32_f16": gptq(4, 32),
        "gptq by channel uint4_g128_f16": gptq(4, -1, sym=True),
        "gptq with a short group uint4_g32_f16": gptq(4, 64, inputs=96),
        "gptq int8_g64_f16": gptq(8, 64, sym=True),
        "gptq uint8_g64_f16": gptq(8, 64),
        "gptq in groups of 16 f32": gptq(4, 16),
        "gptq in act-order f32": gptq(4, 32, desc_act=True),
        "awq uint4_g64_f16": awq(64),
        "compressed uint4_g32_bf16": compressed("pack-quantized", bf16, **int4, group_size=32),
        "compressed uint4_g64_f32": compressed("pack-quantized", f32, **int4, group_size=64, symmetric=False),
        "compressed uint8_g64_f16": compressed("pack-quantized", f16, **int8, group_size=64, symmetric=False),
        "compressed int8_g128_bf16": compressed("int-quantized", bf16, **int8, strategy="channel"),
        "compressed by tensor fp8_g128_f16": compressed("float-quantized", f16, **floats, strategy="tensor"),
        "compressed by channel fp8_g128_bf16": compressed("float-quantized", bf16, **floats, strategy="channel"),
        "compressed by ragged block fp8_g64_f32": compressed(
            "float-quantized", f32, **floats, strategy="block", block_structure=[20, 64]
        ),
        "compressed scaled_nvfp4": compressed(
            "nvfp4-pack-quantized", bf16, **fp4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
        ),
        "compressed mxfp4": compressed("mxfp4-pack-quantized", bf16, **fp4, group_size=32, scale_dtype=torch.uint8),
        "compressed fp8_g32_bf16": compressed(
            "mxfp8-quantized", bf16, **floats, group_size=32, scale_dtype=torch.uint8
        ),
        "transformers by block fp8_g64_f32": fp8((16, 64), torch.rand(2, 2) / 100),
        "transformers by tensor fp8_g128_f32": fp8(None, torch.tensor(0.003)),
        "transformers fp4 experts mxfp4": fp4_experts(),
        "transformers stack mxfp4": mxfp4(),
        "modelopt fp8_g128_f32": modelopt("FP8"),
        "modelopt scaled_nvfp4": modelopt("NVFP4"),
    }


def main():
    torch.manual_seed(0)
    arrays, listing = {}, {}
    for case, (config, tensors, values) in cases().items():
        described = {name: [str(x.dtype).removeprefix("torch."), list(x.shape)] for name, x in tensors.items()}
        listing[case] = {"config": config, "tensors": described, "computed in": str(values.dtype)}
        arrays |= {f"{case}/{name}": x.detach().reshape(-1).view(torch.uint8).numpy() for name, x in tensors.items()}
        arrays[case] = values.detach().float().numpy()
    np.savez_compressed(Path(__file__).parent / "fixtures" / "quantised.npz", listing=json.dumps(listing), **arrays)


if __name__ == "__main__":
    main()
