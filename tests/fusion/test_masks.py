"""What is masked or padded comes out as in eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze
from tests.fusion.oracle import compared, fused, randn

IS_KEPT = torch.arange(19) < torch.tensor([[19], [6], [0]])
LEFT = "scaled_dot_product_attention", "the attention builder left it to PyTorch"

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"attn_mask": IS_KEPT[:, None, None]}],
    ids=["unmasked", "causal", "padded"],
)
@pytest.mark.parametrize("operand", [0, 1, 2], ids=["query", "key", "value"])
def test_attention_spreads_nan_and_infinity_as_eager_does(options, operand):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, **options)

    qkv = [randn(3, 2, 19, 16, seed=seed) for seed in range(3)]
    assert fused(attend, *qkv).kernels == 1
    for special in (math.nan, math.inf, -math.inf, 3e38):
        qkv[operand][1:, 0, 11] = special
        assert compared(attend, *qkv, exact=True).unfused[LEFT] == 1


@pytest.mark.parametrize("rows", [1, 37])
def test_a_replay_follows_its_mask_and_gives_up_on_one_that_is_not_padding(rows):
    def attend(x, mask):
        heads = (x * 2 + 1).view(3, 37, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask) * 2 + 1

    def kernels(lengths, hidden=None):
        mask = (torch.arange(37) < torch.tensor(lengths)[:, None, None, None]).repeat(1, 1, rows, 1)
        if hidden is not None:
            mask[2, 0, -1, hidden] = False
        return fused(attend, randn(3, 37, 32) / 4, mask).kernels

    assert [kernels([37, 5, 20]), kernels([1, 37, 33]), kernels([17, 16, 0])] == [3, 3, 3]
    assert [kernels([37, 5, 36], hidden=34), kernels([37, 5, 36])] == [2, 3]


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    with torch.no_grad():
        yield nn.TransformerEncoder(layer, 2).eval()


def test_padded_rows_of_a_transformer_encoder_are_zero(encoder):
    x, padding = randn(2, 19, 32), ~IS_KEPT[:2]
    assert not braze.fuse(encoder)(x, src_key_padding_mask=padding)[1, 6:].any()
    report = fused(lambda: encoder.forward(x * 2 + 1, None, padding) * 2 + 1, exact=True)
    assert report.fused_ops == 4


def test_an_encoders_parts_treat_a_row_that_is_all_padding_as_eager_does(encoder):
    x, layer = randn(3, 19, 32), encoder.layers[0]
    fused(lambda: layer(x * 2 + 1, src_key_padding_mask=~IS_KEPT), exact=True)
    fused(lambda: layer.self_attn(*[x * 2 + 1] * 3, ~IS_KEPT, need_weights=False)[0], exact=True)


def test_an_encoder_with_no_mask_fuses(encoder):
    assert fused(encoder, randn(2, 19, 32)).fused_ops >= 10


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
def test_an_encoder_can_be_scripted_in_a_block(encoder):
    x, layer = randn(2, 19, 32), encoder.layers[0]
    fused(lambda: torch.jit.script(layer)(x * 2 + 1))
