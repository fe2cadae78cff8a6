"""What a model's config says of its quantisation. What Braze cannot run is refused here."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from braze.errors import ModelError, warn_once
from braze.llm.sources.files import read_json
from braze.llm.sources.rope_config import section, without_nulls
from braze.llm.sources.schemes.gptq import Awq, GptqV1, GptqV1Borrowing, GptqV2
from braze.llm.sources.schemes.layer import Layer, Layout
from braze.llm.sources.schemes.scaled import MX_GROUP, Fp8, Integers, Mxfp4, PackedIntegers

QUANTIZE_CONFIG = "quantize_config.json"
_MOST_LAYOUTS = 64
_LAST_BORROWING_GPTQMODEL = (7, 7, 0)
_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "version": "format",
    "checkpoint_format": "format",
    "method": "quant_method",
}

_Group = Annotated[int, Field(gt=0, multiple_of=16)]
_GroupOrRow = Annotated[int, Field(ge=-1)]


@dataclass(frozen=True)
class Scheme:
    name: str
    layouts: tuple[Layout, ...]


class _Fields(BaseModel):
    """Fields that are neither declared nor `harmless` are refused, unless null or empty."""

    harmless: ClassVar[str] = ""
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _relevant(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        harmless = {"quant_method", *cls.harmless.split()}
        return {
            name: value
            for name, value in without_nulls(fields).items()
            if name in cls.model_fields or (value and name not in harmless)
        }

    def layouts(self) -> list[Layout]:
        raise NotImplementedError


class _Calibrated(_Fields):
    """GPTQ's and AWQ's tools record how they searched, each in its own words."""

    harmless = """
        act_group_aware amp autoround_version backend batch_size block_name_to_quantize
        cache_block_outputs damp_auto_increment damp_percent data_type dataset do_fuse
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
        fuse_max_seq_len gradient_accumulate_steps hyb_act iters lm_head low_gpu_mem_usage lr
        max_input_length minmax_lr model_file_base_name model_name_or_path model_seqlen
        module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse
        modules_to_not_convert nsamples pack_impl pad_token_id provider scale_dtype seqlen
        static_groups to_quant_block_names tokenizer true_sequential use_cuda_fp16 use_exllama
        disable_exllama zero_point"""
    model_config = ConfigDict(extra="allow")

    group_size: _GroupOrRow = 128
    sym: bool = False
    desc_act: bool = False
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None
    meta: dict[str, Any] = {}
    dynamic: dict[str, dict[str, Any]] = {}

    def variants(self) -> list[Any]:
        """This, and what `dynamic` makes of it for some layers."""
        base = self.model_dump(exclude={"dynamic", "meta"})
        changes = {repr(each): each for each in self.dynamic.values() if each}.values()
        # auto-round marks a layer that stays in floats with 16 bits.
        changed = [base | each for each in changes if each.get("bits") not in (16, 32)]
        return [self, *map(self.model_validate, changed)]


class _Gptq(_Calibrated):
    bits: Literal[2, 3, 4, 8]
    format: Literal["gptq", "gptq_v2"] = "gptq"

    def layouts(self) -> list[Layout]:
        return [
            Layout(self._reader(x.bits), x.bits, _group(x.group_size), 1, x.sym, x.desc_act)
            for x in self.variants()
        ]

    def _reader(self, bits: int) -> type[Layer]:
        if self.format == "gptq_v2":
            return GptqV2
        writer = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(self.meta))
        borrows = writer and tuple(map(int, writer.groups())) <= _LAST_BORROWING_GPTQMODEL
        return GptqV1Borrowing if borrows and bits != 3 else GptqV1


class _Awq(_Calibrated):
    bits: Literal[4] = 4
    format: Literal["gemm"] = "gemm"
    backend: str = ""

    def layouts(self) -> list[Layout]:
        if self.backend == "llm-awq":
            raise ValueError("backend is 'llm-awq', whose layout Braze does not read")
        return [Layout(Awq, 4, _group(each.group_size)) for each in self.variants()]


class _Fp8(_Fields):
    harmless = """
        activation_dtype activation_scale_ub activation_scheme dequantize ignored_layers
        kv_cache_scheme modules_to_convert modules_to_not_convert"""

    weight_block_size: tuple[PositiveInt, _Group] = (128, 128)
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    format: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"

    def layouts(self) -> list[Layout]:
        height, group = self.weight_block_size
        blocks = Layout(Fp8, 8, group, height)
        if "weight_block_size" in self.model_fields_set:
            return [blocks]
        return [Layout(Fp8, 8, None, None), Layout(Fp8, 8, None), blocks]


class _Mxfp4(_Fields):
    harmless = "dequantize modules_to_not_convert"

    def layouts(self) -> list[Layout]:
        return [Layout(Mxfp4, 4, MX_GROUP)]


class _Weights(_Fields):
    harmless = "observer observer_kwargs scale_dtype zp_dtype"

    num_bits: Annotated[int, Field(ge=2, le=8)] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: _GroupOrRow | None = None
    block_structure: tuple[PositiveInt, _Group] | None = None
    actorder: Literal["weight", "static", "group", "dynamic", True, False] = False

    def layout(self, format: str) -> Layout:
        reader, bits = _COMPRESSED_READERS.get((format, self.type)), self.num_bits
        height, group = self._block()
        fits = (bits, height, group) == (4, 1, MX_GROUP) if reader is Mxfp4 else bits == 8
        if reader is None or (self.type == "float" and not (self.symmetric and fits)):
            kind = f"{'' if self.symmetric else 'asymmetric '}{self.type}{bits}"
            raise ValueError(f"Braze does not read these {kind} weights in the format {format!r}")
        reordered = self.actorder in ("group", "dynamic", True)
        return Layout(reader, bits, group, height, self.symmetric, reordered)

    def _block(self) -> tuple[int | None, int | None]:
        size = self.group_size
        strategy = self.strategy or {None: "tensor", -1: "channel"}.get(size, "group")
        if strategy == "block" and self.block_structure:
            return self.block_structure
        if strategy == "group" and size:
            return 1, _group(size)
        if strategy in ("block", "group"):
            raise ValueError(f"the strategy {strategy!r} comes with no size")
        return 1 if strategy == "channel" else None, None


_COMPRESSED_READERS: dict[tuple[str, str], type[Layer]] = {
    ("pack-quantized", "int"): PackedIntegers,
    ("int-quantized", "int"): Integers,
    ("naive-quantized", "int"): Integers,
    ("naive-quantized", "float"): Fp8,
    ("float-quantized", "float"): Fp8,
    ("mxfp4-pack-quantized", "float"): Mxfp4,
}
_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
]


class _ConfigGroup(_Fields):
    harmless = "targets input_activations output_activations"

    format: _Format | None = None
    weights: _Weights | None = None


class _Sparsity(BaseModel, defer_build=True):
    format: Literal["dense"] = "dense"  # Its zeros are stored like any other weight.


class _TransformUse(BaseModel, defer_build=True):
    location: Literal["weight_input", "weight_output"]  # The stored weights include these.


class _Transform(BaseModel, defer_build=True):
    apply: list[_TransformUse]


class _Transforms(_Fields):
    config_groups: dict[str, _Transform] = {}


class _CompressedTensors(_Fields):
    harmless = """
        compressed-tensors_version global_compression_ratio ignore kv_cache_scheme
        quantization_status version"""

    format: _Format = "dense"
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None
    config_groups: dict[str, _ConfigGroup] = {}

    def layouts(self) -> list[Layout]:
        groups = self.config_groups.values()
        return [each.weights.layout(each.format or self.format) for each in groups if each.weights]


_METHODS: dict[str, Callable[[Any], _Fields]] = {
    "awq": _Awq.model_validate,
    "gptq": _Gptq.model_validate,
    "compressed-tensors": _CompressedTensors.model_validate,
    "fp8": _Fp8.model_validate,
    "fbgemm_fp8": _Fp8.model_validate,
    "mxfp4": _Mxfp4.model_validate,
}


def find_scheme(config_path: Path, config: dict[str, Any]) -> Scheme | None:
    """The scheme of the model whose config.json is at `config_path` and holds `config`."""
    where = str(config_path)
    try:
        fields = _declared(config)
        method = fields.get("quant_method", None if fields else "gptq")
        if method in ("gptq", "awq"):
            path = config_path.with_name(QUANTIZE_CONFIG)
            beside = read_json(path, optional=True)
            if beside:
                where = f"{config_path} and {QUANTIZE_CONFIG}" if fields else str(path)
            fields = _merged(fields, beside)
            method = fields.get("quant_method", method)
        return _scheme(str(method), fields, where) if fields else None
    except ValidationError as error:
        raise ModelError(f"{where}: {_explain(error)}") from None
    except ValueError as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"{where}: {error}") from None


def _declared(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("quantization"):
        raise ValueError(
            "`quantization` marks MLX's layout, which Braze does not read; use the original model"
        )
    fields = (
        section(config, "quantization_config")
        or section(section(config, "text_config"), "quantization_config")
        or section(config, "compression_config")
    )
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return {"quant_method": "bitsandbytes"} | fields
    if fields and not fields.get("quant_method"):
        raise ValueError("the checkpoint is already quantised, but names no quant_method")
    return fields


def _merged(*configs: dict[str, Any]) -> dict[str, Any]:
    """The first counts, but tensors cannot tell whether it is right about the format."""
    merged: dict[str, Any] = {}
    for config in configs:
        for written, value in without_nulls(config).items():
            name = _SYNONYMS.get(written, written)
            if name == "format":
                value = str(value).lower().removeprefix("awqlinearversion.")  # noqa: PLW2901
                if merged.get(name, value) != value:
                    raise ValueError(f"the format is both {merged[name]!r} and {value!r}")
            merged.setdefault(name, value)
    return merged


def _scheme(method: str, fields: dict[str, Any], where: str) -> Scheme:
    if method not in _METHODS:
        raise ValueError(
            f"the checkpoint is already quantised ({method}), in a scheme that Braze does not "
            f"read; it reads {', '.join(_METHODS)}, and quantises the original as it loads"
        )
    checked = _METHODS[method](fields)
    layouts = tuple(dict.fromkeys(checked.layouts()))
    if len(layouts) > _MOST_LAYOUTS:
        raise ValueError(f"layers are quantised in over {_MOST_LAYOUTS} different ways")
    if checked.model_extra:
        warn_once(f"{where}: ignoring unknown {method} fields: {', '.join(checked.model_extra)}")
    return Scheme(method, layouts)


def _group(size: int) -> int | None:
    if size != -1 and (not size or size % 16):
        raise ValueError(f"group_size is {size}, but Braze reads -1 and multiples of 16")
    return None if size == -1 else size


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"the quantisation field {name} is missing"
    reason = first["msg"].replace("Input should be", "it must be")
    if first["type"] in ("extra_forbidden", "none_required"):
        reason = "it may change the arithmetic"
    value = repr(first["input"])[:80]
    return f"the quantisation field {name} is {value}, which Braze does not read: {reason}"
