"""Every wire format. None needs a web framework, so `braze batch` takes them too."""

from typing import Any

from braze.server.protocols.base import Protocol, Query
from braze.server.protocols.chat import ChatProtocol
from braze.server.protocols.completions import CompletionsProtocol
from braze.server.protocols.embeddings import Embeddings
from braze.server.protocols.messages import MessagesProtocol
from braze.server.protocols.rerank import CohereRerank, JinaRerank, Rerank
from braze.server.protocols.responses import ResponsesProtocol
from braze.server.protocols.tokenize import CountTokens, Detokenize, Tokenize

PROTOCOLS: list[type[Protocol]] = [
    ChatProtocol,
    CompletionsProtocol,
    ResponsesProtocol,
    MessagesProtocol,
]
QUERIES: list[type[Query[Any]]] = [
    Tokenize,
    Detokenize,
    CountTokens,
    Embeddings,
    Rerank,
    CohereRerank,
    JinaRerank,
]
