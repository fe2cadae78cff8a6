"""The reference for quality: transformers, with float32 arithmetic."""

import functools
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from benchmarks.llm.engines.gguf_file import pair_rotary_rows
from benchmarks.llm.models import CACHE, checkpoint, gguf_name


def widen_while_running(layer: torch.nn.Module) -> None:
    """The same arithmetic as in a float32 model, in half the memory."""
    stored = [(weight, weight.data) for weight in layer.parameters()]

    def widen(*_: object) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def narrow(*_: object) -> None:
        for weight, data in stored:
            weight.data = data

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(narrow)


def onednn_linear(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """On AMD processors, oneDNN's float32 product is twice as fast as PyTorch's default."""
    return torch.nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()


class Oracle:
    def __init__(self, model: str) -> None:
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(model))
        decoder = self.model.model
        for module in (decoder.embed_tokens, decoder.norm, self.model.lm_head):
            module.float()
        for layer in decoder.layers:
            widen_while_running(layer)
        for module in decoder.modules():
            if type(module) is torch.nn.Linear and torch.backends.mkldnn.is_available():
                module.forward = functools.partial(onednn_linear, module)

    def save_logits(self, texts: list[list[int]], file: Path, first: int = 0) -> None:
        """Save [texts, positions from `first` on, vocabulary]."""
        positions = len(texts[0]) - first
        with torch.no_grad():
            output = self.model(torch.tensor(texts), logits_to_keep=positions, use_cache=False)
        np.save(file, output.logits.numpy())


class FileOracle(Oracle):
    """With the weights that the `gguf` package widens from a file."""

    def __init__(self, model: str, format: str) -> None:
        super().__init__(model)
        config = self.model.config
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        reader = gguf.GGUFReader(CACHE / model / gguf_name(format))
        tensors = {each.name: each for each in reader.tensors}
        for name, weight in self.model.requires_grad_(False).named_parameters():
            stored, rows = tensors[names.get_name(name, (".weight",))], torch.arange(len(weight))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                rows = pair_rotary_rows(rows, config.head_dim)
            weight[rows] = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
