"""One declaration per setting. After a change here, run `make docs`."""

from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import ByteSize, Field

from braze.settings.schema import About, Schema


class Settings(Schema):
    """The value of every setting at one moment."""

    backend: Annotated[
        str,
        About(
            "Whose kernels run. auto takes the tuned ones where the device has them.",
            allowed="auto, cpu, reference",
        ),
    ] = "auto"

    device: Annotated[
        str,
        About(
            "Where models run. auto takes the accelerator with most free memory, else the CPU.",
            allowed="auto, or a PyTorch device such as cpu or cuda:1",
        ),
    ] = "auto"

    compute_units: Annotated[
        int | None,
        Field(ge=1),
        About(
            "Threads on a CPU, capped by the process's affinity and CPU quota.",
            aliases={"VLLM_BR_DEVICE_SPC_NUM": {}},
            default="physical cores",
        ),
    ] = None

    warp_size: Annotated[
        int | None,
        Field(ge=1),
        About(
            "Lanes per warp that GPU launch shapes assume.",
            aliases={"VLLM_BR_DEVICE_WARP_SIZE": {}},
            default="the device's own",
        ),
    ] = None

    cpu_target: Annotated[
        Literal["auto", "generic", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "neon"],
        About("Instruction set to compile for. One that the processor lacks is an error."),
    ] = "auto"

    cache_dir: Annotated[
        Path,
        About("Folder of the kernel cache.", static=True, default="the user's cache folder"),
    ] = Field(default_factory=lambda: platformdirs.user_cache_path("braze"))

    cache_size: Annotated[
        ByteSize,
        About(
            "Cap on the kernel cache; the least recently used entries go. 0 writes nothing.",
            static=True,
        ),
    ] = ByteSize(1 << 30)

    debug: Annotated[
        bool,
        About(
            "Costly checks, and a log on stderr of each backend choice and compile.",
            aliases={"SPARSE_DEBUG": {}},
        ),
    ] = False

    quantization: Annotated[
        Literal["int8", "int4", "none"],
        About("Format of a model's weights.", aliases={"VLLM_BR_QUANT_METHOD": {}}),
    ] = "int8"

    weight_layout: Annotated[
        Literal["sliced", "shared"],
        About(
            "sliced gives each compute unit its own columns, in memory that it touched first "
            "(NUMA). shared keeps one block, and hands it out dynamically.",
            aliases={"VLLM_BR_WEIGHT_TYPE": {"numa": "sliced", "uma": "shared"}},
        ),
    ] = "sliced"

    gemv_threshold: Annotated[
        int | None,
        Field(ge=0),
        About(
            "Up to this many rows, linear takes the matrix-vector kernel.",
            aliases={"IXFORMER_GEMV_THRESHOLD": {}},
            default="by processor",
        ),
    ] = None

    paged_kv: Annotated[
        bool,
        About(
            "Keep the KV cache in pages. Off gives each sequence one contiguous block.",
            aliases={"VLLM_BR_USE_PAGED_ATTN": {}},
        ),
    ] = True

    paged_attention: Annotated[
        Literal["auto", "single-pass", "split"],
        About(
            "Attend to a context in one pass, or split it among threads.",
            aliases={
                "IXFORMER_PAGED_ATTENTION_ALGO": {"ixinfer": "single-pass", "ixformer": "split"}
            },
        ),
    ] = "auto"

    varlen_attention: Annotated[
        Literal["auto", "tiled", "sdpa"],
        About(
            "Packed attention by Braze's tiled kernel, or by PyTorch's, a sequence at a time.",
            aliases={"IXFORMER_UNPAD_ATTENTION_ALGO": {"ixinfer": "tiled", "ixinfer-ex": "sdpa"}},
        ),
    ] = "auto"

    moe_static_max_tokens: Annotated[
        int,
        Field(ge=0),
        About(
            "Up to this many tokens, a mixture of experts routes in a fixed shape that a launch "
            "graph can replay. Above it, tokens are grouped by expert.",
            aliases={"VLLM_BR_STATIC_MOE_DECODER_MAX_LEN": {}},
        ),
    ] = 256

    fusion_min_elements: Annotated[
        int | None,
        Field(ge=0),
        About("Smaller tensors run eagerly under fusion. 0 fuses everything.", default="measured"),
    ] = None

    sparse_conv: Annotated[
        Literal["auto", "implicit", "gather"],
        About(
            "Sparse convolution by Braze's kernel (implicit), or by PyTorch's gather and matmul.",
            aliases={"SPARSE_BACKEND": {"spconv": "auto", "torchsparse": "auto"}},
        ),
    ] = "auto"

    sparse_attention: Annotated[
        Literal["auto", "tiled", "sdpa"],
        About(
            "Sparse attention by Braze's tiled kernel, or by PyTorch's. Every value that TRELLIS "
            "accepts in its own variables means auto.",
            aliases={
                variable: dict.fromkeys(("xformers", "flash_attn", "sdpa", "naive"), "auto")
                for variable in ("SPARSE_ATTN_BACKEND", "ATTN_BACKEND")
            },
        ),
    ] = "auto"
