"""The language-model engine. Start reading at `api.py`, then `engine/loop.py`.

The server and the commands use only the names listed here.
"""

from braze.llm.api import LLM
from braze.llm.engine.loop import Engine, EngineStats
from braze.llm.engine.request import Request
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from braze.llm.sampling.params import SamplingParams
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
