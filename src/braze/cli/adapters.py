"""The options that name LoRA adapters."""

from typing import TYPE_CHECKING, Annotated

import typer

from braze.errors import ArgumentError

if TYPE_CHECKING:
    from braze import LoRARequest

Lora = Annotated[
    str | None, typer.Option(metavar="PATH", help="A LoRA adapter: a folder, or a name on the hub.")
]
LoraModules = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=PATH", help="A LoRA adapter to serve as a model. May be repeated."),
]


def lora_request(path: str, name: str = "adapter") -> "LoRARequest":
    """What the adapter's config refuses is told now, before the model loads."""
    from braze.llm import LoRARequest
    from braze.llm.sources.adapter import CONFIG_FILE, locate_adapter
    from braze.llm.sources.adapter_config import read_adapter_config

    request = LoRARequest(name, 1, path)
    read_adapter_config(locate_adapter(path) / CONFIG_FILE)
    return request


def lora_requests(modules: list[str], model_name: str) -> list["LoRARequest"]:
    paths: dict[str, str] = {}
    for module in modules:
        name, _, path = module.partition("=")
        if not name or not path:
            raise ArgumentError(f"--lora-modules takes NAME=PATH, not {module!r}")
        if name == model_name or name in paths:
            raise ArgumentError(f"--lora-modules: {name!r} would be the name of two models")
        paths[name] = path
    return [lora_request(path, name) for name, path in paths.items()]
