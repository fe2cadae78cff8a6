"""Writing and training a quantised weight, against a plain one with the same values."""

import copy
import operator

import pytest
import torch
from torch import nn

import braze
from braze import settings
from braze.errors import ArgumentError, BrazeWarning, StateError
from braze.nn import quantization_report
from tests.nn.models import IDS, X, error, make_gpt2, make_model, with_twin

pytestmark = pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")


def add_to_data(weight):
    weight.data += 1e-4


def write_after_assigning(weight):
    values = torch.randn(weight.shape)
    weight.data = values
    values[0] = 0


def write_through_two_views(weight):
    first, second = weight[0], weight.T[1]
    first.add_(1)
    second.mul_(first[1].item())


WRITES = {
    "add_": lambda w: w.add_(1e-4),
    "data.add_": lambda w: w.data.add_(torch.randn(w.shape)),
    "data +=": add_to_data,
    "data =": lambda w: setattr(w, "data", w.data * 2),
    "data = then write": write_after_assigning,
    "detach": lambda w: w.detach().zero_(),
    "row": lambda w: operator.setitem(w, 0, 0),
    "column": lambda w: operator.setitem(w, (slice(None), 3), torch.randn(len(w))),
    "mask": lambda w: operator.setitem(w, w > 0, 0.5),
    "indices": lambda w: operator.setitem(w.data, [1, 4], 2.0),
    "transpose": lambda w: w.T[2:5, ::2].neg_(),
    "chunk": lambda w: w.chunk(3)[1].fill_(1),
    "unbind": lambda w: w.unbind(1)[7].zero_(),
    "diagonal": lambda w: w.diagonal().add_(1),
    "reshape": lambda w: w.reshape(1, *w.shape).to(torch.float32)[0, 2].zero_(),
    "bits": lambda w: w.data.view(torch.int32).bitwise_and_(-65536),
    "two views": write_through_two_views,
    "out=": lambda w: torch.mul(w, 3, out=w),
    "out= view": lambda w: torch.randn(w.shape[1], out=w.data[1]),
    "copy_": lambda w: w.copy_(torch.randn(w.shape)),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "init.normal_": nn.init.normal_,
    "init.eye_": nn.init.eye_,
    "init.kaiming_uniform_": nn.init.kaiming_uniform_,
    "init.trunc_normal_": nn.init.trunc_normal_,
    "init.orthogonal_": nn.init.orthogonal_,
}


def make_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(9, 70)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [lambda: nn.Linear(70, 9), make_conv1d], ids=["linear", "conv1d"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_effect_exactly(write, make, mode):
    layers = with_twin(make(), "int4")
    before = layers[1].weight.clone()
    # Random numbers fill a tensor in the order of its memory.
    layers[1].weight.data = torch.empty_strided(before.shape, layers[0].weight.stride())
    layers[1].weight.data.copy_(before)
    for layer in layers:
        torch.manual_seed(0)
        with mode():
            WRITES[write](layer.weight)
    ours, twin = layers
    assert not torch.equal(twin.weight, before)
    assert torch.equal(ours.state_dict()["weight"], twin.weight)
    torch.testing.assert_close(ours(X), twin(X))


@torch.no_grad()
def test_a_written_layer_says_so_and_can_be_quantised_again():
    model, twin = with_twin(make_model())
    spare = copy.deepcopy(model)
    with pytest.warns(BrazeWarning, match="held at full size"):
        model[3].weight.neg_()
    assert quantization_report(model).converted == {"0": "int8"}
    assert error(spare(X), twin(X)) < 0.03
    assert error(braze.quantize(model)(X), -twin(X)) < 0.03
    assert quantization_report(model).skipped == {}


@torch.no_grad()
def test_a_write_under_fuse_comes_between_the_products_around_it():
    layer, twin = with_twin(nn.Linear(70, 9, bias=False))
    with settings.override(fusion_min_elements=0), braze.fuse():
        before = layer(X)
        layer.weight.data.neg_()
        after = layer(X)
    assert error(before, twin(X)) < 0.03
    assert error(after, -twin(X)) < 0.03


@torch.no_grad()
def test_a_write_that_cannot_take_effect_raises_and_changes_nothing():
    layer = braze.quantize(nn.Linear(70, 9))
    expected = layer(X)
    with pytest.raises(StateError, match="cannot change the shape"):
        layer.weight.t_()
    with pytest.raises(RuntimeError, match="size of tensor"):
        layer.weight.add_(torch.ones(5))
    with pytest.raises(ArgumentError, match="weight's shape"):
        torch.ones(5, out=layer.weight.data)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 0
    with pytest.raises(StateError, match="DLPack"):
        torch.from_dlpack(layer.weight.detach())
    assert torch.equal(layer(X), expected)


def test_a_part_of_a_weight_shows_its_values():
    ours, twin = (layer.weight.detach()[2] for layer in with_twin(nn.Linear(70, 9)))
    assert (repr(ours), f"{ours[3]:.4f}") == (repr(twin), f"{twin[3]:.4f}")
    assert ours.tolist() == twin.tolist()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merged_adapter_is_kept(safe_merge):
    peft = pytest.importorskip("peft")
    model = braze.quantize(make_gpt2(), "int4")
    config = peft.LoraConfig(
        target_modules=["c_attn", "lm_head"], init_lora_weights=False, fan_in_fan_out=True
    )
    with torch.no_grad():
        base = model(IDS).logits
        adapted = peft.get_peft_model(model, config).eval()
        expected = adapted(IDS).logits
        merged = adapted.merge_and_unload(safe_merge=safe_merge)(IDS).logits
    assert error(merged, expected) < 0.02 < 0.2 < error(base, expected)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_training_updates_the_weights(optimizer):
    models = with_twin(make_model(), "int4")
    for model in models:
        steps = optimizer(model.parameters(), lr=0.01)
        for _ in range(3):
            steps.zero_grad()
            model(X).square().mean().backward()
            steps.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("shape", [(70,), (3, 11, 70)])
def test_a_weight_alone_gets_its_gradient_beside_the_quantised_product(shape):
    (layer, twin), x = with_twin(nn.Linear(70, 9, bias=False)), torch.randn(shape)
    with torch.no_grad():
        expected = layer(x)
    assert torch.equal(layer(x), expected)
    for each in (layer, twin):
        each(x).mul_(expected).sum().backward()
    torch.testing.assert_close(layer.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("make", [make_model, make_gpt2])
def test_an_optimiser_from_before_quantize_raises_unless_the_weights_are_frozen(make):
    model = make()
    stale = torch.optim.SGD(model.parameters(), lr=0.1)
    braze.quantize(model)
    (model(X) if make is make_model else model(IDS).logits).square().mean().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(StateError, match=r"made before braze\.quantize"):
        stale.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for name in quantization_report(model).converted:
        model.get_submodule(name).weight.requires_grad_(False)
    stale.step()
    bias = next(name for name in before if name.endswith("bias"))
    assert not torch.equal(model.state_dict()[bias], before[bias])


def test_an_embedding_that_was_tied_may_be_trained_alone():
    model = braze.quantize(make_gpt2())
    table = model.transformer.wte.weight
    model(IDS).logits.square().mean().backward()
    expected = table - table.grad
    torch.optim.SGD([table], lr=1).step()
    assert torch.equal(table, expected)


def test_a_first_layer_with_no_bias_gets_its_gradient_under_fuse():
    (layer, twin), x = with_twin(nn.Linear(70, 9, bias=False)), torch.randn(33, 70)
    with settings.override(fusion_min_elements=0), braze.fuse():
        layer(x).sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, twin.weight.grad)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.apply_(abs),
        lambda weight: weight[2].map_(weight[3], max),
        lambda weight: weight[0].copy_(torch.ones(70).map2_(weight[1], weight[2], min)),
    ],
    ids=["apply_", "map_", "map2_"],
)
def test_python_callbacks_read_and_write_the_values(write):
    layer, twin = with_twin(nn.Linear(70, 9))
    for each in (layer, twin):
        write(each.weight.data)
    assert torch.equal(layer.state_dict()["weight"], twin.weight)


@pytest.mark.parametrize(
    "share", [lambda x: x.share_memory_(), lambda x: torch.empty(0).set_(x)], ids=["shm", "set_"]
)
def test_memory_is_shared_only_once_it_exists(share):
    weight = braze.quantize(nn.Linear(70, 9)).weight.data
    with pytest.raises(StateError, match="no memory to share"):
        share(weight)
    weight[0] = 1
    share(weight).zero_()
    assert not weight.any()
