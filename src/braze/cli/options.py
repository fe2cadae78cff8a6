"""The arguments that several commands take."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a GGUF file.")
]
MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[
    float | None,
    typer.Option(
        help="0 always takes the likeliest token. By default, the model's own; "
        "if it has none, 0 for generate and 0.7 for chat."
    ),
]
Quantization = Annotated[
    str | None,
    typer.Option(
        help="auto, int8, int4 or none. By default, BRAZE_QUANTIZATION or auto, which keeps a "
        "quantised file's own codes, and gives floats int8."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda:1 and so on. By default, BRAZE_DEVICE or auto.")
]
TensorParallel = Annotated[int, typer.Option(help="How many ranks split each layer.")]
PipelineParallel = Annotated[int, typer.Option(help="How many stages share out the layers.")]
DataParallel = Annotated[int, typer.Option(help="How many replicas share out the requests.")]
ExpertParallel = Annotated[
    bool | None,
    typer.Option(help="Replicas share out a mixture's experts. By default they do."),
]
