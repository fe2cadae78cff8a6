"""Against llama.cpp's converter and vocabularies. LLAMA_CPP_SOURCE names its source's folder."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from braze.llm.sources.gguf.header import read_header
from braze.llm.text.gguf_vocabulary import tokenizer_files
from tests.distributed.crew import Crew
from tests.llm.checkpoints import mean_kl
from tests.llm.converted import CASES, logits

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")
SEPARATOR = "\n__ggml_vocab_test__\n"
REFUSED_ON_RANKS = ("qwen35, Q8_0", "qwen35moe, Q8_0")  # A block spans the heads of two ranks.


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    subprocess.run([sys.executable, "-m", "tests.llm.converted", SOURCE, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def crew():
    with Crew(2) as ranks:
        yield ranks


def answers(crew, path, **options):
    yield logits(path, options)
    if path.stem not in REFUSED_ON_RANKS:
        yield crew.run(logits, path, options | {"tensor_parallel_size": 2})[0]


@pytest.mark.parametrize("name", CASES)
def test_floats_give_transformers_logits(converted, crew, name):
    for actual, _ in answers(crew, converted / f"{name}.gguf", quantization="none"):
        np.testing.assert_allclose(actual, np.load(converted / f"{name}.npy"), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_q8_0_keeps_its_codes_and_is_close(converted, crew, name):
    expected = torch.tensor(np.load(converted / f"{name}, Q8_0.npy"))
    for actual, quantization in answers(crew, converted / f"{name}, Q8_0.gguf"):
        assert quantization == "Q8_0"
        assert mean_kl(expected, torch.tensor(actual)) < 0.02


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "phi-3", "llama-bpe"])
def test_a_real_vocabulary_gives_llama_cpps_ids(name):
    path = Path(SOURCE, "models", f"ggml-vocab-{name}.gguf")
    files = tokenizer_files(read_header(path), embedding_rows=1 << 20)
    tokenizer = tokenizers.Tokenizer.from_str(files.tokenizer_json)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, x.split())) for x in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(each, add_special_tokens=False).ids for each in texts] == expected
