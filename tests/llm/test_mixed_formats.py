"""Which matrices of a model take more bits than `quantization` names."""

import pytest

from braze import LLM, ops
from braze.llm.layers.loader import WeightLoader, layer_format
from tests.llm.checkpoints import write_checkpoint


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("model.layers.11.mlp.down_proj", 6),
        ("model.language_model.layers.11.mlp.experts", 6),
        ("model.layers.11.block_sparse_moe.input_linear.weight", 6),
        ("model.layers.11.shared_mlp.input_linear", 6),
        ("model.layers.11.feed_forward.w1", 6),
        ("transformer.h.11.mlp.c_fc", 6),
        ("model.layers.11.self_attn.o_proj", 4),
        ("model.layers.1.mlp.down_proj", 4),
        ("model.layers.12.mlp.down_proj", 4),
    ],
)
def test_only_the_last_mlp_takes_more_bits(name, bits):
    assert layer_format(ops.weight_format("int4"), name, 12).bits == bits
    assert layer_format(ops.weight_format("int8"), name, 12).name == "int8"


def test_a_model_is_packed_in_those_formats(tmp_path, monkeypatch):
    bits, part = {}, WeightLoader._part

    def note(self, weight, bias, outputs, inputs):
        bits.update(dict.fromkeys(outputs, weight.format.bits))
        return part(self, weight, bias, outputs, inputs)

    monkeypatch.setattr(WeightLoader, "_part", note)
    with LLM(write_checkpoint(tmp_path), quantization="int4") as llm:
        last = f"model.layers.{llm.config.num_hidden_layers - 1}.mlp"
    wide = {name for name, size in bits.items() if size == 6}
    assert wide == {f"{last}.{each}_proj" for each in ("gate", "up", "down")}
    assert set(bits.values()) == {4, 6}
