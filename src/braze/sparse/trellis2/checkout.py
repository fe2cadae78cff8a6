"""What changes for the rest of TRELLIS.2's source, once its sparse package is Braze's."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from braze.sparse import dense
from braze.sparse.adapting import Adaptation

_NEED_CUDA = ("o_voxel", "cumesh", "flex_gemm", "nvdiffrast", "nvdiffrec_render")
_ADVICE = (
    "Braze runs TRELLIS.2's sparse networks, but not its mesh extraction, mesh editing, "
    "texture sampling or rendering, which need CUDA."
)


def _use_braze_layers(module: Any) -> None:
    """The autoencoder's blocks hold PyTorch's layers, which are slow in float16 on most CPUs."""
    module.nn = SimpleNamespace(**vars(nn) | {"Linear": dense.Linear, "SiLU": dense.SiLU})
    module.LayerNorm32 = dense.LayerNorm32


ADAPTATION = Adaptation(
    optional=dict.fromkeys(_NEED_CUDA, _ADVICE) | {"utils3d": f"Its renderers use it. {_ADVICE}"},
    # These move to CUDA before they call what is absent, which would hide the advice.
    cuda_packages=("trellis2.representations", "trellis2.renderers", "trellis2.utils.render_utils"),
    cpu_patches={"trellis2.models.sc_vaes.sparse_unet_vae": _use_braze_layers},
)
