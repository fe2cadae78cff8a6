"""Outputs recorded from TRELLIS, and from a repaired copy for the calls that it gets wrong.

A case names its inputs, lists steps that each store a result, and says what some results must be.
"""

import json
import operator
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import braze.sparse as sp

FOLDER = Path(__file__).parent / "golden"
CASES = [
    pytest.param(case, folder, manifest["tolerance"], id=case["name"])
    for folder in (FOLDER, FOLDER / "fixes")
    for manifest in [json.loads((folder / "manifest.json").read_text())]
    for case in manifest["cases"]
]
TAGS = {
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda bounds: slice(*bounds),
    "numpy_float64": np.float64,
    "torch": lambda name: getattr(torch, name),
    "torch_module": lambda name: getattr(torch.nn, name)(),
    "package": lambda name: operator.attrgetter(name)(sp),
}


def argument(written, known):
    match written:
        case str() if written.startswith("$"):
            return known[written[1:]]
        case list():
            return [argument(each, known) for each in written]
        case dict():
            return next(TAGS[tag](content) for tag, content in written.items())
    return written


def perform(step, known, recorded):
    def keywords(written):
        return {name: argument(each, known) for name, each in written.items()}

    args, kwargs = argument(step["args"], known), keywords(step["kwargs"])
    match step:
        case {"class": name, "init": init, "state": state}:
            layer = TAGS["package"](name)(**keywords(init))
            layer.load_state_dict({key: recorded[each] for key, each in state.items()})
            return layer(*args, **kwargs)
        case {"function": name}:
            return TAGS["package"](name)(*args, **kwargs)
        case {"method": name}:
            return getattr(args[0], name)(*args[1:], **kwargs)
    return getattr(operator, step["operator"])(*args)


def check(actual, wanted, recorded, tolerance):
    match wanted:
        case {"value": value}:
            assert actual == value
        case {"tensor": name}:
            torch.testing.assert_close(actual, recorded[name], atol=tolerance, rtol=tolerance)
        case {"items": items}:
            for pair in zip(actual, items, strict=True):
                check(*pair, recorded, tolerance)
        case _:
            feats, coords = recorded[wanted["feats"]], recorded[wanted["coords"]]
            if wanted.get("any_row_order"):  # spconv's is arbitrary, and ours is sorted.
                order = np.lexsort(coords.numpy().T[::-1])
                feats, coords = feats[order], coords[order]
            assert list(actual.shape) == wanted["shape"]
            assert actual.layout == [slice(*rows) for rows in wanted["layout"]]
            torch.testing.assert_close(actual.coords, coords)
            torch.testing.assert_close(actual.feats, feats, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("case", "folder", "tolerance"), CASES)
def test_recording(backend, case, folder, tolerance):
    recorded = load_file(folder / case["file"])
    known = {}
    for name, given in case["inputs"].items():
        parts = [
            recorded[given[key]].clone() for key in ("tensor", "feats", "coords") if key in given
        ]
        known[name] = parts[0] if "tensor" in given else sp.SparseTensor(*parts)
    for step in case["steps"]:
        known[step["result"]] = perform(step, known, recorded)
    for name, wanted in case["expect"].items():
        check(known[name], wanted, recorded, tolerance)
    for name, given in case["inputs"].items():
        check(known[name], given, recorded, 0)
