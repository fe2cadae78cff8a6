"""Saving, loading, copying and converting a quantised model."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import braze
from braze import settings
from braze.nn import quantization_report
from tests.nn.models import FORMATS, IDS, X, error, make_gpt2, make_model

pytestmark = pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_another_model_loads_exactly_the_same_weights(format, dtype, assign):
    source, target = (braze.quantize(make_model(seed), format).to(dtype) for seed in (0, 1))
    target.load_state_dict(through_a_file(source.state_dict()), assign=assign)
    assert torch.equal(target(X.to(dtype)), source(X.to(dtype)))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_model_that_loads_its_own_values_does_not_move(format):
    model = braze.quantize(make_gpt2(), format)
    expected = model(IDS).logits
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(model(IDS).logits, expected)
    other = braze.quantize(make_gpt2(1), format)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(IDS).logits, expected)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_codes_move_between_backends(format):
    source = braze.quantize(make_model(), format)
    with settings.override(backend="reference"):
        target = braze.quantize(make_model(1), format)
        target.load_state_dict(source.state_dict())
        state = target.state_dict()
    back = braze.quantize(make_model(2), format)
    back.load_state_dict(state)
    assert torch.equal(back(X), source(X))


def test_plain_values_are_quantised_to_the_layer_s_format():
    model = braze.quantize(make_model(1), "int4")
    model.load_state_dict(make_model().state_dict())
    assert torch.equal(model(X), braze.quantize(make_model(), "int4")(X))
    model.load_state_dict(braze.quantize(make_model(2), "int8").state_dict())
    assert set(quantization_report(model).converted.values()) == {"int4"}
    assert error(model(X), make_model(2)(X)) < 0.2


def test_an_int4_state_dict_of_0_1_0_is_not_rounded_a_second_time():
    """The file is that version's `state_dict()` of a quantised `Linear(64, 128)`."""
    state = safetensors.torch.load_file(Path(__file__).with_name("int4_of_0_1_0.safetensors"))
    layer, other, fresh = (braze.quantize(torch.nn.Linear(64, 128), "int4") for _ in range(3))
    layer.load_state_dict(state)
    assert error(layer.weight.unpack(), state["weight"]) < 0.02  # A rounding moves it by 0.08.
    assert torch.equal(layer.bias, state["bias"])
    other.load_state_dict(through_a_file(layer.state_dict()))
    assert torch.equal(other.weight.unpack(), layer.weight.unpack())
    layer.load_state_dict(torch.nn.Linear(64, 128).state_dict())
    assert layer.packed.format == fresh.packed.format


def test_values_that_were_edited_win_over_their_codes():
    model = braze.quantize(make_model())
    expected, state = model(X), model.state_dict()
    state["3.weight"].neg_()
    model.load_state_dict(state)
    assert error(model(X), -expected) < 0.03


def test_a_written_weight_round_trips_and_can_be_restored():
    model, other = (braze.quantize(make_model(seed), "int4") for seed in (0, 1))
    expected, state = model(X), model.state_dict()
    model[3].weight[0] = 0
    other.load_state_dict(through_a_file(model.state_dict()))
    assert torch.equal(other(X), model(X))
    model.load_state_dict(state)
    assert torch.equal(model(X), expected)


def test_a_state_dict_that_does_not_fit_is_named():
    model = braze.quantize(make_model())
    state = model.state_dict()
    del state["0.weight"]
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"0.weight".*size mismatch for 3.weight'):
        model.load_state_dict(state | {"3.weight": torch.zeros(9, 71)})


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_a_file(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_the_same_and_apart(duplicate):
    model = braze.quantize(make_gpt2(), "int4")
    model.transformer.h[0].mlp.c_fc.weight[0] = 0
    expected, other = model(IDS).logits, duplicate(model)
    assert torch.equal(other(IDS).logits, expected)
    assert quantization_report(other) == quantization_report(model)
    for parameter in other.parameters():
        assert isinstance(parameter, torch.nn.Parameter)
        parameter.zero_()
    assert torch.equal(model(IDS).logits, expected)


def test_conversions_keep_the_codes():
    model = braze.quantize(make_model(), "int4")
    expected, weight = model[3](X), model[3].weight
    assert model.half().cpu()[3].weight is weight
    assert weight.dtype == torch.float16
    assert torch.equal(model.float()[3](X), expected)
    assert model.to("meta")[3].weight.is_meta
