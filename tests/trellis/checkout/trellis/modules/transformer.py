import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    attn_mode, use_rope = "full", False

    def __init__(self, channels, heads, normed, context_channels=None):
        super().__init__()
        self.channels, self.num_heads, self.qk_rms_norm = channels, heads, normed
        if context_channels:
            self.to_q = nn.Linear(channels, channels)
            self.to_kv = nn.Linear(context_channels, 2 * channels)
        else:
            self.to_qkv = nn.Linear(channels, 3 * channels)
        for name in ("q_rms_norm", "k_rms_norm") * normed:
            self.add_module(name, nn.ParameterDict({"gamma": torch.ones(heads, channels // heads)}))
        self.to_out = nn.Linear(channels, channels)

    def forward(self, x, context=None):
        if context is None:
            parts = self.to_qkv(x).chunk(3, -1)
        else:
            parts = self.to_q(x), *self.to_kv(context).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.num_heads, -1)) for part in parts)
        if self.qk_rms_norm:
            q = F.rms_norm(q, q.shape[-1:]) * self.q_rms_norm.gamma
            k = F.rms_norm(k, k.shape[-1:]) * self.k_rms_norm.gamma
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))
        return self.to_out(mixed.transpose(1, 2).flatten(2))


class ModulatedTransformerCrossBlock(nn.Module):
    def __init__(
        self, width, context, heads, qk_rms_norm, qk_rms_norm_cross=False, share_mod=False
    ):
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width, 1e-6, n == 1) for n in range(3))
        self.self_attn = Attention(width, heads, qk_rms_norm)
        self.cross_attn = Attention(width, heads, qk_rms_norm_cross, context)
        layers = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.mlp = nn.ModuleDict({"mlp": nn.Sequential(*layers)})
        self.share_mod = share_mod
        if not share_mod:
            self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x, mod, context):
        mods = (mod if self.share_mod else self.adaLN_modulation(mod))[:, None].chunk(6, -1)
        x = x + mods[2] * self.self_attn(self.norm1(x) * (1 + mods[1]) + mods[0])
        x = x + self.cross_attn(self.norm2(x), context)
        return x + mods[5] * self.mlp.mlp(self.norm3(x) * (1 + mods[4]) + mods[3])
