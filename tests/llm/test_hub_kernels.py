"""transformers may fetch no kernel for Braze. A mock stands in for the hub."""

from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels as theirs
from transformers.models.rwkv import modeling_rwkv

from braze.errors import MissingFileError
from braze.llm.models.transformers import hub_kernels
from braze.llm.models.transformers.config import TransformersConfig
from braze.llm.models.transformers.model import TransformersModel


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(hub_kernels, "_get_kernel", hub := Mock())
    monkeypatch.setattr(theirs, "is_kernels_available", lambda: True)
    assert theirs.get_kernel_hub is hub_kernels._guarded
    return hub


def test_rwkv_on_cuda_fetches_no_kernel(tmp_path, monkeypatch, hub):
    for name in ("kernels", "ninja", "torch_cuda"):
        monkeypatch.setattr(modeling_rwkv, f"is_{name}_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "rwkv_cuda_kernel", None)
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    TransformersConfig(tmp_path, False, None).build()
    hub.assert_not_called()
    transformers.RwkvForCausalLM(config)  # The caller's own use is as it was.
    hub.assert_called_once()


def test_a_running_model_fetches_no_kernel(hub):
    class Fetching(torch.nn.Module):
        def forward(self, input_ids):
            theirs.get_kernel("some/kernel")

    with pytest.raises(MissingFileError, match="some/kernel"):
        TransformersModel(Fetching(), torch.device("cpu"), 2)(torch.zeros(1))
    hub.assert_not_called()
