"""Small models, and their unquantised twins, which are the oracle."""

import copy

import torch
from torch import nn

import braze
from braze import ops

FORMATS = ["int8", "int4", ops.WeightFormat("three bits", range(-4, 4))]
X = torch.randn(3, 11, 70, generator=torch.Generator().manual_seed(1))
IDS = torch.arange(14).view(2, 7)


def make_model(seed=0):
    torch.manual_seed(seed)
    shared = nn.Linear(70, 70)
    return nn.Sequential(shared, nn.GELU(), nn.Sequential(shared), nn.Linear(70, 9, bias=False))


def make_gpt2(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=99, n_positions=16, n_embd=70, n_layer=1, n_head=2)
    return GPT2LMHeadModel(config).eval()


def with_twin(model, format="int8"):
    """The quantised model, and a plain one that holds the values that it stands for."""
    twin = copy.deepcopy(model)
    twin.load_state_dict(braze.quantize(model, format).state_dict())
    return model, twin


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
