"""The language-model engine. Start reading at `api.py`, then `engine/loop.py`.

The server and the commands use only the names listed here.
"""

from braze.llm.api import LLM
from braze.llm.async_api import AsyncLLM
from braze.llm.deltas import CallArguments, CallStart, Content, Delta, Reasoning, ToolCall
from braze.llm.engine.loop import Engine, EngineStats
from braze.llm.engine.request import Request
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.engine_thread import EngineThread
from braze.llm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from braze.llm.pooling.params import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from braze.llm.pooling.pooler import Pooler
from braze.llm.pooling.sequence import PoolingInput, PoolingSequence
from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.structured import StructuredOutputsParams
from braze.llm.sources.adapter import Adapter
from braze.llm.sources.adapter_cache import LoRARequest
from braze.llm.text.chat_options import ChatOptions
from braze.llm.text.tokenizer import Tokenizer

__all__ = [
    "LLM",
    "Adapter",
    "AsyncLLM",
    "CallArguments",
    "CallStart",
    "ChatOptions",
    "CompletionOutput",
    "Content",
    "Delta",
    "EmbeddingRequestOutput",
    "Engine",
    "EngineStats",
    "EngineThread",
    "FinishReason",
    "LoRARequest",
    "Logprob",
    "Pooler",
    "PoolingInput",
    "PoolingParams",
    "PoolingSequence",
    "Prompt",
    "Reasoning",
    "Request",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "Sequence",
    "StructuredOutputsParams",
    "Tokenizer",
    "ToolCall",
]
