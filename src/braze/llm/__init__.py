"""The language-model engine. Start reading at `api.py`, then `engine/loop.py`.

The server and the commands use only the names listed here.
"""

from braze.llm.api import LLM
from braze.llm.engine import Engine, EngineStats
from braze.llm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from braze.llm.request import Prompt, Request
from braze.llm.sampling.params import SamplingParams
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer

__all__ = [
    "LLM",
    "CompletionOutput",
    "Engine",
    "EngineStats",
    "FinishReason",
    "Logprob",
    "Prompt",
    "Request",
    "RequestOutput",
    "SamplingParams",
    "Sequence",
    "Tokenizer",
]
