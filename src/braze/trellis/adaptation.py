"""What `braze.sparse.install()` changes in TRELLIS's modules as they are imported."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from braze.errors import DeviceError
from braze.sparse.adapting import Adaptation
from braze.trellis.encoder import ImageEncoder, normalize_pixels
from braze.trellis.extra import INSTALL
from braze.trellis.models import accelerate

_USE_EXPORT = (
    "Without TRELLIS's CUDA renderers, braze.trellis.to_glb(outputs['mesh'][0]) makes a textured "
    "GLB and braze.trellis.render_preview() a picture of it; `braze trellis` does both."
)
_FOR_RENDERING = (
    "cv2",
    "diff_gaussian_rasterization",
    "diffoctreerast",
    "igraph",
    "nvdiffrast",
    "pymeshfix",
    "pyvista",
    "scipy",
    "trimesh",
    "utils3d",
    "xatlas",
)


def _check_tensor(tensor: Tensor, shape: Sequence[int | None], *, throw: bool) -> bool:
    """The one function that FlexiCubes takes from Kaolin, always with `throw=False`."""
    sizes = zip(shape, tensor.shape, strict=False)
    return tensor.ndim == len(shape) and all(wanted in (None, size) for wanted, size in sizes)


def _quaternion_to_matrix(quaternions: Any) -> Any:
    from scipy.spatial.transform import Rotation

    return Rotation.from_quat(quaternions, scalar_first=True).as_matrix()


def _matrix_to_quaternion(matrices: Any) -> Any:
    from scipy.spatial.transform import Rotation

    return Rotation.from_matrix(matrices).as_quat(canonical=True, scalar_first=True)


class SkipRandomInit(TorchFunctionMode):
    """For weights that a checkpoint is about to replace: drawing them takes most of a load."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.uniform_, torch.nn.init.uniform_, torch.nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def load_model(models: Any, path: str) -> torch.nn.Module:
    """`trellis.models.from_pretrained(path)`, ready for inference on Braze's kernels."""
    with SkipRandomInit():
        model: torch.nn.Module = models.from_pretrained(path)
    return accelerate(model.eval())


def _accelerate_pipelines(module: Any) -> None:
    load = module.Pipeline.from_pretrained

    @wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        with SkipRandomInit():
            pipeline = load(*args, **kwargs)
        for model in pipeline.models.values():
            accelerate(model)
        return pipeline

    module.Pipeline.from_pretrained = staticmethod(from_pretrained)


def _use_our_encoder(module: Any) -> None:
    def init_image_cond_model(pipeline: Any, name: str) -> None:
        pipeline.models["image_cond_model"] = ImageEncoder(name)
        pipeline.image_cond_model_transform = normalize_pixels

    module.TrellisImageTo3DPipeline._init_image_cond_model = init_image_cond_model


def _refuse(*names: str) -> Callable[[Any], None]:
    """A patch after which these functions, or the constructors of these classes, raise."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise DeviceError(f"TRELLIS's {name} needs CUDA. {_USE_EXPORT}")

        return refuse

    def patch(module: Any) -> None:
        for name in vars(module).keys() & names:
            if isinstance(found := getattr(module, name), type):
                found.__init__ = refusal(name)  # type: ignore[misc]
            else:
                setattr(module, name, refusal(name))

    return patch


ADAPTATION = Adaptation(
    optional={
        **dict.fromkeys(_FOR_RENDERING, _USE_EXPORT),
        "kaolin": "TRELLIS's setup.sh installs it.",
        "open3d": "Run pip install open3d.",
        "rembg": f"Give an image with a transparent background or, {INSTALL}.",
        "torchvision": "Run pip install torchvision.",
        "transformers": "Run pip install transformers.",
    },
    substitutes={
        "kaolin.utils.testing.check_tensor": _check_tensor,
        "utils3d.numpy.matrix_to_quaternion": _matrix_to_quaternion,
        "utils3d.numpy.quaternion_to_matrix": _quaternion_to_matrix,
    },
    cuda_packages=("trellis.models", "trellis.pipelines", "trellis.representations"),
    cpu_patches={
        "trellis.pipelines.base": _accelerate_pipelines,
        "trellis.pipelines.trellis_image_to_3d": _use_our_encoder,
        "trellis.renderers.gaussian_render": _refuse("GaussianRenderer"),
        "trellis.renderers.mesh_renderer": _refuse("MeshRenderer"),
        "trellis.renderers.octree_renderer": _refuse("OctreeRenderer"),
        "trellis.utils.postprocessing_utils": _refuse(
            "bake_texture", "postprocess_mesh", "simplify_gs", "to_glb"
        ),
        "trellis.utils.render_utils": _refuse(
            "render_frames", "render_multiview", "render_snapshot", "render_video"
        ),
    },
)
