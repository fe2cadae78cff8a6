"""Which class of transformers runs a model, and what its config says of sizes."""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from braze.errors import BrazeError, ModelError
from braze.llm.models.transformers.experts import expert_matrices, routed_share
from braze.llm.models.transformers.hub_kernels import no_hub_kernels
from braze.llm.sources.files import read_json

_LENGTH_FIELDS = "max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"
_DEFAULT_LENGTH = 8192  # for models whose config sets no limit


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """A model's code may raise anything. Whatever it does becomes a `ModelError`."""
    try:
        yield
    except (BrazeError, MemoryError):
        raise
    except Exception as error:
        text = " ".join(str(error).split())
        raise ModelError(f"{problem} ({type(error).__name__}: {text:.300})") from error


class TransformersConfig:
    """A config that transformers has accepted, and built a model from, without any weight.

    `max_model_len` stands in for the limit of a model that has none.
    """

    def __init__(self, folder: Path, trust_remote_code: bool, max_model_len: int | None) -> None:
        self.fields, self._trusts = read_json(folder / "config.json"), trust_remote_code
        if self.fields.get("quantization_config"):
            raise ModelError("a checkpoint that is already quantised needs a native family")
        is_known = str(self.fields.get("model_type")) in transformers.CONFIG_MAPPING
        if not is_known and not (self.fields.get("auto_map") and trust_remote_code):
            raise self._unknown(f"model_type {self.fields.get('model_type')!r}")
        with refusing("its config is not accepted"):
            self._config: Any = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
            text = self._config.get_text_config(decoder=True)
            self.vocab_size: int = text.vocab_size
        if self._config.is_encoder_decoder:
            raise ModelError("it is an encoder-decoder, and Braze runs decoders")
        if getattr(self._config, "transformers_weights", None):
            raise ModelError("transformers_weights is set, but Braze reads model.safetensors")
        self.skeleton = self.build()
        self._check_architecture()
        limits = (getattr(text, name, None) for name in _LENGTH_FIELDS)
        limit = next((each for each in limits if isinstance(each, int) and each > 0), None)
        self.longest_context = limit or max_model_len or _DEFAULT_LENGTH

    @no_hub_kernels()
    def build(self) -> Any:
        """The model, with its parameters on the meta device and its buffers real."""
        kind: Any = transformers.AutoModelForCausalLM
        is_remote = self._trusts and kind.__name__ in self.fields.get("auto_map", ())
        if not is_remote and type(self._config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            if type(self._config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                raise self._unknown(f"causal language model for {self._config.model_type}")
            kind = transformers.AutoModelForImageTextToText
        # Initialising a model draws random numbers, which are the caller's.
        with refusing("it cannot be built"), _meta_parameters(), torch.random.fork_rng([]):
            model = kind.from_config(
                copy.deepcopy(self._config),
                trust_remote_code=self._trusts,
                dtype=torch.float32,
                # Either could otherwise name a kernel on the hub.
                attn_implementation="eager",
                experts_implementation="eager",
            )
        return model.eval().requires_grad_(False)

    def prefill_operations(self, tokens: int) -> int:
        """The multiplications and additions in a prompt's weight products."""
        head, total = self.skeleton.get_output_embeddings(), 0.0
        for module in self.skeleton.modules():
            if isinstance(module, nn.Linear | transformers.Conv1D):
                total += module.weight.numel() * (1 if module is head else tokens)
            for name in expert_matrices(module):
                total += getattr(module, name).numel() * routed_share(module) * tokens
        return int(2 * total)

    def _check_architecture(self) -> None:
        """Weights that were trained for other code may well fit this class, and give nonsense."""
        kind, model_type = type(self.skeleton), self.fields.get("model_type")
        given = self.fields.get("architectures") or []
        names = [str(each).lower() for each in (given if isinstance(given, list) else [given])]
        known = [
            name.lower()
            for name, each in vars(sys.modules[kind.__module__]).items()
            if isinstance(each, type) and issubclass(each, transformers.GenerationMixin)
        ]
        wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(str(model_type), "")
        # Some types are run by another's class, under names that transformers does not have.
        is_alias = type(self._config).model_type != model_type and "causallm" in "".join(names)
        if (
            names
            and not is_alias
            and not {*names} & {*known, kind.__name__.lower(), wrapper.lower()}
        ):
            raise self._unknown(f"language model {given!r} for {model_type}")

    def _unknown(self, what: str) -> ModelError:
        hint = (
            "; code that comes with a model is never run without trust_remote_code=True "
            "(--trust-remote-code)"
            if self.fields.get("auto_map") and not self._trusts
            else ""
        )
        return ModelError(f"version {transformers.__version__} has no {what}{hint}")


@contextmanager
def _meta_parameters() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, value: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or value.is_meta:  # The second keeps ties.
            return None
        return nn.Parameter(value.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
