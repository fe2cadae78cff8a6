"""Have a library pack and unpack small random matrices, and keep the result beside this file.

    pip install --no-deps --target FOLDER autoawq==0.2.7.post3
    python record.py autoawq FOLDER

The others are auto-gptq==0.7.1, compressed-tensors==0.21.0 with loguru, compressed-tensors==0.10.2
with frozendict (as `compressed-tensors-0.10`; later ones dropped `g_idx`), and gptqmodel 7.7.0
(FOLDER is its unpacked source archive; record auto-gptq first). A file holds the packed tensors,
and in its metadata the version, each case's config, and a digest of each unpacked matrix.
"""

import ast
import hashlib
import importlib.metadata
import json
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SHAPES = {"wide": (64, 96), "tall": (96, 64)}


def digest(matrix):
    return hashlib.sha256((matrix.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def skip_package_imports(folder, *packages):
    """Their `__init__`s import whole toolkits, and compiled kernels."""
    for name in packages:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(folder, *name.split(".")))]


def random_layer(shape, bits, group, *, symmetric=False, lowest_zero=0, reordered=False):
    """A linear layer whose weights lie on a grid; its scales, zero points and groups."""
    rows, columns = shape
    index = torch.arange(columns) // (columns if group == -1 else group)
    index = index[torch.randperm(columns)] if reordered else index
    grid = rows, int(index.max()) + 1
    scales = ((0.5 + torch.rand(grid)) / 4 / 2**bits).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, grid).float()
    zeros = torch.full(grid, 2.0 ** (bits - 1)) if symmetric else zeros
    linear = torch.nn.Linear(columns, rows, bias=False)
    linear.weight.data = (torch.randint(2**bits, shape) - zeros[:, index]) * scales[:, index]
    return linear, scales, zeros, index.int()


def autoawq(folder, shape):
    skip_package_imports(folder, "awq", "awq.modules", "awq.modules.linear", "awq.utils")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for group in (32, 16):
        linear, scales, zeros, _ = random_layer(shape, 4, group)
        layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        matrix = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
        config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
        yield f"awq, groups of {group}", config | {"zero_point": True}, layer.state_dict(), matrix


def auto_gptq(folder, shape):
    skip_package_imports(folder, "auto_gptq")
    with mock.patch.dict(sys.modules, autogptq_cuda_64=None):
        from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, group, symmetric, reordered in [
        ("4 bits", 4, 64, True, False),
        ("4 bits, reordered", 4, 32, False, True),
        ("2 bits", 2, 16, False, False),
        ("3 bits, reordered", 3, 32, False, True),
        ("8 bits, by row", 8, -1, True, True),
    ]:
        # This library damages the neighbours of a zero point of 0 as it packs.
        linear, *grid = random_layer(
            shape, bits, group, symmetric=symmetric, lowest_zero=1, reordered=reordered
        )
        layer = QuantLinear(bits, group, shape[1], shape[0], False)
        layer.pack(linear, *grid)
        matrix = layer(torch.eye(shape[1])).T
        config = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": reordered}
        tensors = layer.state_dict() | {"scales": layer.scales.half()}
        yield f"gptq, {name}", config | {"quant_method": "gptq"}, tensors, matrix


def gptqmodel(folder, shape):
    """AutoGPTQ's codes, with random zero points that this library stores in either version."""
    skip_package_imports(folder, "gptqmodel", "gptqmodel.utils", "gptqmodel.quantization")
    sys.modules["gptqmodel.utils.logger"] = mock.Mock()
    sys.modules["gptqmodel.utils.torch"] = mock.Mock(HAS_NPU=False)
    from gptqmodel.utils import model_dequant

    source = ast.parse(Path(folder, "gptqmodel/utils/model.py").read_text())
    source.body = [x for x in source.body if getattr(x, "name", "").endswith("_format_module")]
    names = {"BaseQuantLinear": object, "QuantizeConfig": object, "log": mock.Mock()}
    names |= vars(model_dequant) | {"nn": torch.nn}
    exec(compile(source, "model.py", "exec"), names)

    recorded = load_file(HERE / "auto-gptq.safetensors")
    side = next(name for name, each in SHAPES.items() if each == shape)
    for case, bits, group, format in [
        ("4 bits, reordered", 4, 32, "gptq_v2"),
        ("4 bits, reordered", 4, 32, "gptq"),
        ("2 bits", 2, 16, "gptq"),
        ("3 bits, reordered", 3, 32, "gptq"),
    ]:
        prefix = f"gptq, {case}/{side}/"
        tensors = {k.removeprefix(prefix): x for k, x in recorded.items() if k.startswith(prefix)}
        tensors["qzeros"] = torch.randint(-(2**31), 2**31, tensors["qzeros"].shape).int()
        config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False}
        with tempfile.NamedTemporaryFile() as file:
            widened = tensors | {"scales": tensors["scales"].float()}
            save_file({f"layer.{name}": x for name, x in widened.items()}, file.name)
            v2 = config | {"checkpoint_format": "gptq_v2"}
            unpacked = model_dequant.convert_gptq_file(Path(file.name), torch.float32, v2, "cpu")
        if format == "gptq":
            layer = mock.Mock(qzeros=tensors["qzeros"], bits=bits, planar=False)
            layer.pack_dtype = torch.int32
            names["convert_gptq_v2_to_v1_format_module"](layer, layer)
        config |= {"checkpoint_format": format, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
        yield f"gptqmodel, {format}, {case}", config, tensors, unpacked["layer.weight"]


def compressed_config(format, weights):
    group = {"targets": ["Linear"], "weights": weights.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def widen_scales(tensors):
    """The libraries round weights to their scales' dtype."""
    scales = tensors["weight_scale"]
    return tensors | {"weight_scale": scales.float() if scales.is_floating_point() else scales}


def compressed_tensors(_folder, shape):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    group, block = {"strategy": "group", "group_size": 32}, {"block_structure": [48, 64]}
    channel, block = {"strategy": "channel"}, block | {"strategy": "block"}
    fp4 = {"type": "float", "num_bits": 4, "scale_dtype": torch.uint8}
    for format, name, fields in [
        ("pack", "4 bits", group | {"num_bits": 4}),
        ("pack", "4 bits, zero points", group | {"num_bits": 4, "symmetric": False}),
        ("pack", "3 bits, zero points", group | {"num_bits": 3, "symmetric": False}),
        ("pack", "5 bits, by tensor", {"num_bits": 5, "symmetric": False}),
        ("pack", "8 bits, zero points", channel | {"symmetric": False}),
        ("int", "by channel", channel),
        ("naive", "4 bits, by block", block | {"num_bits": 4, "symmetric": False}),
        ("naive", "fp8 by tensor", {"type": "float"}),
        ("float", "by channel", channel | {"type": "float"}),
        ("float", "by block", block | {"type": "float"}),
        ("mxfp4-pack", "4 bits", group | fp4),
    ]:
        weights = QuantizationArgs(**fields)
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        sizes = {"group": (1, 32), "channel": (1, shape[1]), "tensor": shape}
        size = sizes.get(weights.strategy, weights.block_structure)
        weight = (torch.randn(shape) + 0.5 * torch.randn(shape[0], 1)) / 10
        low, high = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], size, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scale, zero = calculate_qparams(low.bfloat16(), high.bfloat16(), weights)
        if weights.strategy == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        compressor = BaseCompressor.get_value_from_registry(f"{format}-quantized")
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(state, scheme)
        matrix = compressor.decompress(widen_scales(tensors), scheme)["weight"]
        config = compressed_config(f"{format}-quantized", weights)
        yield f"{format}-quantized, {name}", config, tensors, matrix


def old_compressed_tensors(_folder, shape):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    weights = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    linear, scales, _, index = random_layer(shape, 4, 32, symmetric=True, reordered=True)
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight.data, scales, weights, g_idx=index)
    tensors |= {"weight_scale": scales.half(), "weight_g_idx": index}
    matrix = compressor.decompress_weight(widen_scales(tensors), weights)
    config = compressed_config("pack-quantized", weights)
    yield "pack-quantized, reordered", config, tensors, matrix


LIBRARIES = {
    "autoawq": autoawq,
    "auto-gptq": auto_gptq,
    "gptqmodel": gptqmodel,
    "compressed-tensors": compressed_tensors,
    "compressed-tensors-0.10": old_compressed_tensors,
}


def record(library, folder):
    sys.path.insert(0, folder)
    torch.manual_seed(0)
    stored, cases = {}, {}
    for side, shape in SHAPES.items():
        for case, config, tensors, matrix in LIBRARIES[library](folder, shape):
            assert matrix.shape == shape
            stored |= {f"{case}/{side}/{k}": x.contiguous().clone() for k, x in tensors.items()}
            cases.setdefault(case, {"config": config})[side] = digest(matrix)
    if library == "gptqmodel":
        version = importlib.import_module("gptqmodel.version").__version__
    else:
        version = importlib.metadata.version(library.removesuffix("-0.10"))
    metadata = {"version": version, "cases": json.dumps(cases)}
    save_file(stored, HERE / f"{library}.safetensors", metadata)


if __name__ == "__main__":
    record(*sys.argv[1:])
