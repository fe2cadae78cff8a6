import pytest
import torch

from braze import LLM, SamplingParams
from braze.llm.engine.runner import Runner
from braze.llm.sampling.logprobs import TopLogprobs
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
        run, remaining, logits = Runner.run, iter(tokens), []

        def dictated(runner, plan):
            result = run(runner, plan)
            for each in result.chunks:
                logits.append(runner.logits[0].clone())
                each.token = next(remaining)
                if each.logprobs is not None:
                    each.logprobs = TopLogprobs.of(logits[-1], each.token, options["logprobs"])
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Runner, "run", dictated)
            patch.setattr(llm.engine.scheduler, "speculator", None)  # A step reads one token.
            params = SamplingParams(max_tokens=len(tokens), **options)
            [result] = llm.generate({"prompt_token_ids": prompt}, params)
        return result.outputs[0], torch.stack(logits)

    return dictate


@pytest.fixture
def plans(monkeypatch):
    """The plan of each step that is run in this process."""
    run, seen = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda runner, plan: seen.append(plan) or run(runner, plan))
    return seen
