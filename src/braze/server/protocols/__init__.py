"""One file a wire format. To add one, subclass `Protocol` and list it here."""

from braze.server.protocols.base import Protocol
from braze.server.protocols.chat import ChatProtocol
from braze.server.protocols.completions import CompletionsProtocol

PROTOCOLS: tuple[type[Protocol], ...] = (ChatProtocol, CompletionsProtocol)
