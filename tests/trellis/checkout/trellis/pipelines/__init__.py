from trellis.pipelines import samplers
from trellis.pipelines.trellis_image_to_3d import TrellisImageTo3DPipeline

__all__ = ["TrellisImageTo3DPipeline", "samplers"]
