"""The language-model engine. Start reading at `api.py`, then `engine.py`."""

from braze.llm.api import LLM
from braze.llm.outputs import CompletionOutput, RequestOutput
from braze.llm.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]
