import torch


class FlowEulerGuidanceIntervalSampler:
    def __init__(self, sigma_min):
        pass

    def sample(self, model, x, cond, neg_cond, steps, cfg_strength, **_):
        for step in range(steps, 0, -1):
            t = torch.tensor([1000 * step / steps])
            guided, blank = model(x, t, cond), model(x, t, neg_cond)
            x = x - (guided + (guided - blank) * cfg_strength) / steps
        return x
