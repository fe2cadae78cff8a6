"""`braze serve`. The server is imported when it runs, so that --help is quick."""

from functools import partial
from typing import Annotated

import typer

import braze
from braze.cli.options import (
    DataParallel,
    Device,
    ExpertParallel,
    Model,
    PipelineParallel,
    Quantization,
    TensorParallel,
)
from braze.cli.startup import import_engine, works_for_rank_zero
from braze.errors import ArgumentError, StateError, warn_once


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(help="The bearer token that /v1 requires.")] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients use. By default, MODEL.")
    ] = None,
    quantization: Quantization = None,
    device: Device = None,
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its answer.")
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, typer.Option(help="The tokens that the KV cache holds, over all requests.")
    ] = None,
    enable_prefix_caching: Annotated[
        bool, typer.Option(help="Reuse the work on prompts that start alike.")
    ] = True,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most requests running or queued; more get a 429.")
    ] = 256,
    tensor_parallel_size: TensorParallel = 1,
    pipeline_parallel_size: PipelineParallel = 1,
    data_parallel_size: DataParallel = 1,
    enable_expert_parallel: ExpertParallel = None,
) -> None:
    """Serve OpenAI's completion routes. SIGTERM lets running requests finish."""
    if api_key is not None and not api_key.strip():
        raise ArgumentError("--api-key is empty")
    import_engine()
    try:
        from braze.server import listener
        from braze.server.app import create_app
    except ImportError as error:
        raise StateError(
            f"this needs the serve extra: in a clone, pip install '.[serve]' ({error})"
        ) from None

    load = partial(
        braze.LLM,
        model,
        quantization=quantization,
        device=device,
        max_model_len=max_model_len,
        kv_cache_tokens=kv_cache_tokens,
        enable_prefix_caching=enable_prefix_caching,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        enable_expert_parallel=enable_expert_parallel,
    )
    if works_for_rank_zero(load):
        return
    with listener.bind(host, port) as socket:
        if api_key is None and not listener.is_loopback(socket):
            warn_once(f"anyone who can reach {host} can use this server; see --api-key")
        with load() as llm:
            name = served_model_name or model
            listener.run(create_app(llm, name, api_key=api_key, max_requests=max_requests), socket)
