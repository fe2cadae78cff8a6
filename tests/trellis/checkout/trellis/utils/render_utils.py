import nvdiffrast.torch as dr


def render_video(sample):
    return dr.rasterize(sample)
