"""One declaration per setting. After a change here, run `make docs`."""

from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import ByteSize, Field, NonNegativeInt, field_validator

from braze.settings.schema import About, Schema

weight_format_names = ["auto", "int8", "int4", "none"]
"""What `quantization` takes. Formats lie above settings, so `ops.register_format` adds to this."""


class Settings(Schema):
    """The value of every setting at one moment."""

    backend: Annotated[
        str,
        About(
            "Whose kernels run. auto takes the tuned ones where the device has them.",
            allowed="auto, cpu, triton, reference, or a plugin's name",
        ),
    ] = "auto"

    device: Annotated[
        str,
        About(
            "Where models run. auto takes the freest accelerator that has tuned kernels which "
            "pass their check, else the CPU.",
            allowed="auto, or a PyTorch device such as cpu or cuda:1",
        ),
    ] = "auto"

    visible_devices: Annotated[
        tuple[NonNegativeInt, ...] | None,
        About(
            "The accelerators that Braze may use. They keep PyTorch's numbering.",
            static=True,
            default="all",
            allowed="all, or indices such as 0,2",
        ),
    ] = None

    compute_units: Annotated[
        int | None,
        Field(ge=1),
        About(
            "Threads on a CPU, capped by the process's affinity and CPU quota, and fewer while "
            "other work holds the cores. On a GPU, the multiprocessors to fill.",
            aliases={"VLLM_BR_DEVICE_SPC_NUM": {}},
            default="physical cores, up to torch.get_num_threads(); or the GPU's own",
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
        Literal[
            "auto",
            "generic",
            "avx2",
            "avx2-vnni",
            "avx512",
            "avx512-vnni",
            "avx512-bf16",
            "amx",
            "neon",
            "neon-i8mm",
        ],
        About("Instruction set to compile for. One that the processor lacks is an error."),
    ] = "auto"

    cache_dir: Annotated[
        Path,
        About(
            "Folder of the kernel and weight caches.",
            static=True,
            default="the user's cache folder",
        ),
    ] = Field(default_factory=lambda: platformdirs.user_cache_path("braze"))

    cache_size: Annotated[
        ByteSize,
        About(
            "Cap on the kernel cache; the least recently used entries go. 0 writes nothing.",
            static=True,
        ),
    ] = ByteSize(1 << 30)

    weight_cache_size: Annotated[
        ByteSize | None,
        About(
            "Cap on the cache of packed weights; the least recently used models go. 0 turns it "
            "off.",
            default="half of the disk's free space, up to 128GiB; 0 if BRAZE_CACHE_SIZE is 0",
            allowed="a size, such as 20GiB",
        ),
    ] = None

    debug: Annotated[
        bool,
        About(
            "Costly checks, and a log on stderr of each backend choice and compile.",
            aliases={"SPARSE_DEBUG": {}},
        ),
    ] = False

    quantization: Annotated[
        str,
        About(
            "Format of a model's weights. auto keeps a quantised file's own codes, and gives "
            "floats int8. ops.register_format adds others.",
            aliases={"VLLM_BR_QUANT_METHOD": {}},
        ),
    ] = "auto"

    @field_validator("quantization")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in weight_format_names:
            raise ValueError("not registered")
        return name

    @classmethod
    def allowed(cls, name: str) -> str:
        """Say in words which values a setting takes."""
        return ", ".join(weight_format_names) if name == "quantization" else super().allowed(name)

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

    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "int8"],
        About(
            "Format of the KV cache. auto takes integers where the weights are quantised and the "
            "processor multiplies integers faster."
        ),
    ] = "auto"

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
            "Up to this many tokens, a mixture of experts gives every token's choices rows of "
            "their own, in a fixed shape. Above it, tokens are grouped by expert.",
            aliases={"VLLM_BR_STATIC_MOE_DECODER_MAX_LEN": {}},
        ),
    ] = 256

    fusion_min_elements: Annotated[
        int | None,
        Field(ge=0),
        About(
            "Smaller tensors run eagerly under fusion. 0 fuses everything, and times nothing.",
            default="262144 on the CPU; no fusion on a GPU",
        ),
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
                variable: dict.fromkeys(
                    ("xformers", "flash_attn", "flash_attn_3", "sdpa", "naive"), "auto"
                )
                for variable in ("SPARSE_ATTN_BACKEND", "ATTN_BACKEND")
            },
        ),
    ] = "auto"

    comm_backend: Annotated[
        str | None,
        About(
            "The torch.distributed backend that ranks talk through.",
            default="by device",
            allowed="a backend's name, such as gloo or nccl",
        ),
    ] = None

    comm_library: Annotated[
        Path | None,
        About(
            "A vendor's collective library, loaded before the process group starts.",
            aliases={"VLLM_SCCL_SO_PATH": {}},
            static=True,
            default="none",
            allowed="a path",
        ),
    ] = None

    comm_shm_size: Annotated[
        ByteSize,
        Field(gt=0),
        About(
            "Shared buffer of each group of ranks. Larger messages go in pieces.",
            aliases={"IXFORMER_COMM_SHM_SIZE": {}},
            allowed="a size above 0, such as 64MiB",
        ),
    ] = ByteSize(16 << 20)

    comm_timeout: Annotated[
        float,
        Field(gt=0, allow_inf_nan=False),
        About("Seconds before a silent rank is an error.", allowed="a number above 0"),
    ] = 60

    fused_allreduce: Annotated[
        int | None,
        Field(ge=0),
        About(
            "Largest directly linked group that reduces inside the kernel, with residual and "
            "norm. 0 or 1 is off.",
            aliases={"VLLM_BR_USE_FUSED_ALLREDUCE": {}},
            default="from the topology",
        ),
    ] = None

    host_allreduce: Annotated[
        bool,
        About("Reduce through host memory and gloo.", aliases={"VLLM_BR_USE_CPU_ALL_REDUCE": {}}),
    ] = False

    fp32_allreduce: Annotated[
        bool,
        About(
            "Sum half-precision tensors across ranks in fp32.",
            aliases={"VLLM_BR_USE_FP32_ALL_REDUCE": {}},
        ),
    ] = True

    host_pipeline: Annotated[
        bool,
        About(
            "Pipeline stages pass activations through host memory and gloo.",
            aliases={"VLLM_PP_CPU_SEND_RECV": {}},
        ),
    ] = False

    overlap: Annotated[
        bool,
        About(
            "All-reduce one chunk of rows while multiplying the next.",
            aliases={"IXFORMER_ENABLE_OVERLAP_COMM": {}},
        ),
    ] = False

    overlap_chunks: Annotated[
        int,
        Field(ge=1),
        About("How many chunks an overlap has.", aliases={"IXFORMER_OVERLAP_CHUNKS": {}}),
    ] = 2

    overlap_split_ratio: Annotated[
        float | None,
        Field(gt=0, lt=1),
        About(
            "The first chunk's share of the rows in an overlap.",
            aliases={"IXFORMER_OVERLAP_SPLIT_RATIO": {}},
            default="even",
            allowed="a number between 0 and 1",
        ),
    ] = None

    overlap_gemm: Annotated[
        Literal["braze", "torch"],
        About(
            "Who multiplies in an overlap: Braze's kernel, or PyTorch's BLAS (float weights only).",
            aliases={"IXFORMER_OVERLAP_GEMM_METHOD": {"0": "braze", "1": "torch"}},
        ),
    ] = "braze"

    shard_embedding: Annotated[
        bool,
        About(
            "Split the embedding and the output head by vocabulary across ranks.",
            aliases={"VLLM_BR_EMBEDDING_S0B": {}},
        ),
    ] = True

    group_by_topology: Annotated[
        bool,
        About(
            "Form tensor-parallel groups from directly linked ranks, not consecutive ones.",
            aliases={"VLLM_BR_ENABLE_TP_GROUPS_IN_SUPERNODE": {}},
        ),
    ] = True

    randomize_dummy_inputs: Annotated[
        bool,
        About(
            "An idle data-parallel rank steps with random tokens, so that its filler spreads "
            "over the experts.",
            aliases={"VLLM_RANDOMIZE_DP_DUMMY_INPUTS": {}},
        ),
    ] = False

    @field_validator("visible_devices", mode="before")
    @classmethod
    def _split_indices(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return None if value.strip().lower() == "all" else value.split(",")
