import pytest
import torch

from braze import LLM, SamplingParams
from braze.llm.runner import Runner
from tests.llm.checkpoints import load_oracle, write_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def llm(folder):
    with LLM(folder, quantization="none", device="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture
def dictate():
    """Make an LLM generate the given tokens. Returns its result, and its logits at each step."""

    def dictate(llm, prompt, tokens, **options):
        sample, remaining, logits = Runner.sample, iter(tokens), []

        def dictated(runner, chunks):
            if not sample(runner, chunks):
                return []
            logits.append(runner.logits[0].clone())
            return [next(remaining)]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Runner, "sample", dictated)
            params = SamplingParams(max_tokens=len(tokens), **options)
            [result] = llm.generate({"prompt_token_ids": prompt}, params)
        return result.outputs[0], torch.stack(logits)

    return dictate
