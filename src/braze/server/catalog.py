"""The models that clients can name: the base model, and each LoRA adapter on it."""

import logging
import time
from collections.abc import Iterable
from typing import Any

from braze.errors import MissingFileError, ModelError, OutOfMemoryError
from braze.llm import LLM, Adapter, LoRARequest
from braze.server.errors import ApiError

_log = logging.getLogger(__name__)


class Catalog:
    """Clients never give an adapter's path, and are never told it."""

    def __init__(self, llm: LLM, name: str, adapters: Iterable[LoRARequest]) -> None:
        """Raises if an adapter does not fit the model."""
        self.name, self._llm = name, llm
        self._adapters = {each.lora_name: each for each in adapters}
        for request in self._adapters.values():
            llm.load_adapter(request)
        card = {"object": "model", "created": int(time.time()), "owned_by": "braze"}
        card["max_model_len"] = llm.max_model_len
        card["sampling_defaults"] = llm.sampling_defaults
        parents = {name: None} | dict.fromkeys(self._adapters, name)
        self.cards = {each: {"id": each, **card, "parent": parents[each]} for each in parents}

    def card(self, model: str | None) -> dict[str, Any]:
        """A request that names no model gets the base."""
        model = self.name if model is None else model
        if model not in self.cards:
            others = ", and the adapters in /v1/models" if self._adapters else ""
            message = f"there is no model {model[:80]!r} here; this server runs {self.name!r}"
            raise ApiError(404, message + others, code="model_not_found", param="model")
        return self.cards[model]

    def adapter(self, model: str) -> Adapter | None:
        """This may read files, so it is not for the event loop."""
        try:
            return self._llm.load_adapter(self._adapters.get(model))
        except (MissingFileError, ModelError, OutOfMemoryError) as error:
            _log.error("the adapter %r cannot be loaded: %s", model, error)
            message = f"the adapter {model!r} cannot be loaded; the server's log has the cause"
            raise ApiError(503, message, code="adapter_unavailable") from None
