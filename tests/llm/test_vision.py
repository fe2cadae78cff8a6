"""Qwen2-VL with images in its prompt, and both layouts of M-RoPE, against transformers."""

import base64
import io
import sys

import pytest
import torch
from PIL import Image as Pillow

from braze import LLM, BrazeError, SamplingParams
from braze.llm.engine.runner import Runner
from braze.llm.images import ImageGrid, open_picture
from braze.llm.layers.batch import Span
from braze.llm.layers.mrope import MRope, positions
from braze.llm.sources.config import RopeConfig
from tests.llm.families import IMAGE_TOKEN, asking, image_part, picture, write_family

GREEDY = SamplingParams(max_tokens=14, temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vision")


@pytest.fixture(scope="module")
def oracle(folder):
    return write_family(folder, "qwen2_vl")


@pytest.fixture(scope="module")
def llm(folder, oracle):
    with LLM(
        folder, quantization="none", device="cpu", speculative_config={"method": "none"}
    ) as llm:
        yield llm


# The last has 600 tokens, so it spans two steps.
@pytest.mark.parametrize("sizes", [[(24, 16)], [(9, 30), (21, 13)], [(120, 80)]], ids=str)
def test_logits_match_transformers(folder, llm, oracle, monkeypatch, sizes):
    from transformers import Qwen2VLImageProcessorPil

    run, logits = Runner.run, []

    def watched(runner, plan):
        result = run(runner, plan)
        logits.extend(runner.logits[: len(result.chunks)].clone())
        return result

    monkeypatch.setattr(Runner, "run", watched)
    pictures = [picture(*size) for size in sizes]
    [result] = llm.chat(asking("See", *map(image_part, pictures), "What is it?"), GREEDY)

    tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    expected = oracle(tokens, mm_token_type_ids=(tokens == IMAGE_TOKEN).int(), **inputs).logits[0]
    torch.testing.assert_close(torch.stack(logits), expected[-14:], atol=0.01, rtol=0)


def test_the_prefix_cache_and_the_batch_tell_images_apart(folder, llm):
    pictures = [picture(40, 40, 1), picture(40, 40, 2), picture(40, 40, 1)]
    asked = [asking("x" * 40, {"type": "image", "image": each}, "y" * 40) for each in pictures]
    asked.insert(1, asking("no image"))
    with LLM(folder, quantization="none", device="cpu", enable_prefix_caching=False) as plain:
        alone = [plain.chat(each, GREEDY)[0] for each in asked]
    together = llm.chat(asked, GREEDY)
    assert together == alone
    assert alone[0].outputs != alone[2].outputs
    assert [result.num_cached_tokens for result in together] == [0, 0, 32, 192]


def test_an_image_that_the_device_has_no_room_for(llm, monkeypatch):
    monkeypatch.setattr(llm._prompts.vision, "_tower", lambda *_, **__: torch.empty(1 << 58))
    with pytest.raises(MemoryError, match="smaller images") as caught:
        llm.chat(asking(image_part(picture(56, 56))))
    assert isinstance(caught.value, BrazeError)


def test_an_image_token_in_a_message_is_text(llm):
    asked = asking("<|image_pad|><|image", "_pad|>", image_part(picture(8, 8)))
    token_ids = llm.prepare_chat(asked).token_ids
    assert token_ids.count(IMAGE_TOKEN) == 4
    assert llm.tokenizer.decode(token_ids) == "[user]<|image_pad|><|image_pad|>()[assistant]"


def test_interleaved_mrope_matches_qwen3_vls():
    from transformers.models.qwen3_vl import configuration_qwen3_vl, modeling_qwen3_vl

    fields = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
    config = configuration_qwen3_vl.Qwen3VLTextConfig(head_dim=16, rope_parameters=fields)
    span = Span(2, [0] * 23, [ImageGrid(4, 3, 5)])
    heads = torch.randn(23, 3, 16, generator=torch.Generator().manual_seed(0))
    ids = torch.from_numpy(positions(span)).T[:, None]
    tables = modeling_qwen3_vl.Qwen3VLTextRotaryEmbedding(config)(heads, ids)
    expected, _ = modeling_qwen3_vl.apply_rotary_pos_emb(heads[None], heads[None], *tables, 2)

    ours = RopeConfig(**fields, mrope_interleaved=True, original_max_position_embeddings=99)
    rope = MRope(ours, 16, heads.device)
    rope.prepare([span])
    rope.rotate(heads, None)
    torch.testing.assert_close(heads, expected[0])


def test_pictures_are_upright_and_on_white():
    file, exif = io.BytesIO(), Pillow.Exif()
    exif[0x0112] = 6  # Taken with the camera on its side.
    picture(8, 4).save(file, "JPEG", exif=exif)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    assert open_picture(url).size == (4, 8)
    assert open_picture(Pillow.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)


def url(text):
    return {"type": "image_url", "image_url": {"url": text}}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: [url("cat.png")], "must be a data URL"),
        (lambda: [url("data:image/png;base64,A")], "not valid base64"),
        (lambda: [url("data:image/png;base64,AAAA")], "one of PNG"),
        (lambda: [image_part(picture(8, 8), "TIFF")], "one of PNG"),
        (lambda: [url(image_part(picture(8, 8))["image_url"]["url"][:-120])], "damaged"),
        (lambda: [url(None)], "data URL or a Pillow image"),
        (lambda: [image_part(Pillow.new("1", (8000, 7000)))], "at most 50,000,000 pixels"),
        (lambda: [image_part(picture(300, 1))], "aspect ratio"),
        (lambda: [image_part(picture(160, 160))], "takes 1600 tokens"),
    ],
)
def test_a_bad_image(llm, parts, message):
    with pytest.raises(BrazeError, match=message):
        llm.chat(asking(*parts()))


@pytest.mark.usefixtures("oracle")
def test_the_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(BrazeError, match=r"install .*\[vision\]"):
        LLM(folder)
