"""The `tokenizers` object for tokenizer.json, with the settings of the model's other files."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from braze.errors import ArgumentError, ModelError
from braze.llm.text.tokenizer_files import TokenizerFiles

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ALWAYS_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token")
_CLASSES_WITHOUT_SETTINGS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_MAX_UNUSED_IDS = 1 << 16
_SHORT_TEXT = 1 << 10  # characters


def build_backend(files: TokenizerFiles) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(files.tokenizer_json)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{files.origin}: tokenizer.json is damaged: {error}") from None
    try:
        listed = _listed_tokens(files, backend)
        backend = _with_renamed_tokens(backend, listed)
        _set_prefix_space(backend, files.tokenizer_config)
        _add_listed_tokens(backend, listed)
        _add_special_tokens(backend, files)
    except Exception as error:
        raise ModelError(
            f"{files.origin}: the tokens in tokenizer_config.json, special_tokens_map.json or "
            f"added_tokens.json do not fit tokenizer.json: {error}"
        ) from None
    # Left over from training in some files; they would change prompts silently.
    backend.no_truncation()
    backend.no_padding()
    return backend


def encode(
    backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False
) -> tokenizers.Encoding:
    """Other threads run meanwhile, unless the text is too short for that to matter."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the prompt is not valid Unicode: {error.reason}") from None
    if len(text) <= _SHORT_TEXT:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    # Only the batch calls release the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


def _added_token(fields: Mapping[str, Any]) -> AddedToken:
    return AddedToken(
        fields["content"], **{flag: fields[flag] for flag in _FLAGS if flag in fields}
    )


def _listed_tokens(files: TokenizerFiles, backend: tokenizers.Tokenizer) -> dict[int, AddedToken]:
    """The tokens to which the other files give an id."""
    if (listed := files.tokenizer_config.get("added_tokens_decoder")) is not None:
        return {int(token_id): _added_token(fields) for token_id, fields in listed.items()}
    # The older file has no flags, so it yields to tokenizer.json.
    known, special = backend.get_added_tokens_decoder(), _special_tokens(files)
    return {
        token_id: special.get(text) or AddedToken(text, normalized=True)
        for text, token_id in files.added_tokens.items()
        if token_id not in known
    }


def _special_tokens(files: TokenizerFiles) -> dict[str, AddedToken]:
    """The tokens that the other files call special, by their text."""
    settings = files.settings()
    values: list[Any] = list(files.named_tokens().values())
    values += [settings[name] for name in files.named_tokens() if name in settings]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(name), list):
            values += settings[name]
    fields = (value if isinstance(value, dict) else {"content": value} for value in values)
    return {each["content"]: _added_token(each | {"special": True}) for each in fields}


def _with_renamed_tokens(
    backend: tokenizers.Tokenizer, listed: dict[int, AddedToken]
) -> tokenizers.Tokenizer:
    """Fine-tunes give a reserved token a new text, and may do so in the config alone."""
    names = {
        old: token.content
        for token_id, token in listed.items()
        if backend.token_to_id(token.content) is None and (old := backend.id_to_token(token_id))
    }
    if not names:
        return backend
    fields = json.loads(backend.to_str())
    for token in fields["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    vocabulary = fields["model"]["vocab"]
    fields["model"]["vocab"] = {names.get(text, text): id_ for text, id_ in vocabulary.items()}
    return tokenizers.Tokenizer.from_str(json.dumps(fields))


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: dict[int, AddedToken]) -> None:
    """The library numbers new tokens in a row, so placeholders take the ids in between."""
    known = backend.get_added_tokens_decoder()
    first_free = max(backend.get_vocab_size(with_added_tokens=False), max(known, default=-1) + 1)
    new = {
        token_id: token
        for token_id, token in listed.items()
        if backend.token_to_id(token.content) is None
    }
    end = max(new, default=-1) + 1
    if end - first_free - len(new) > _MAX_UNUSED_IDS:
        raise ValueError(f"id {end - 1} is far beyond the vocabulary of {first_free}")
    tokens = [token for token_id, token in listed.items() if token_id not in new]
    tokens += [
        new.get(token_id) or AddedToken(f"<|unused_id_{token_id}|>", special=True)
        for token_id in range(first_free, end)
    ]
    backend.add_tokens(tokens)


def _add_special_tokens(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> None:
    """One that has no id in any file is left out, since the model has no embedding for it."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    tokens = [
        token
        for text, token in _special_tokens(files).items()
        if text not in known and backend.token_to_id(text) is not None
    ]
    named = files.named_tokens()
    tokens += [known[named[name]] for name in _ALWAYS_SPECIAL if named.get(name) in known]
    backend.add_special_tokens(tokens)


def _set_prefix_space(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Where a SentencePiece vocabulary puts a space before text: first, always or never."""
    if config.get("tokenizer_class") in _CLASSES_WITHOUT_SETTINGS:
        return
    legacy, adds_space = config.get("legacy"), config.get("add_prefix_space")
    if (legacy is False or adds_space is False) and _prepends_in_normalizer(backend):
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    metaspace = backend.pre_tokenizer
    if not isinstance(metaspace, pre_tokenizers.Metaspace):
        return
    has_space = metaspace.prepend_scheme != "never"
    if adds_space is False:
        metaspace.prepend_scheme = "never"
    elif (has_space and legacy is not None) or (adds_space and not has_space):
        metaspace.prepend_scheme = "always" if legacy else "first"
    if adds_space is not None:
        spelling = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", int(adds_space), 0)])


def _prepends_in_normalizer(backend: tokenizers.Tokenizer) -> bool:
    """Older files do, and so put a space after every special token too."""
    if backend.normalizer is None or backend.pre_tokenizer is not None:
        return False
    steps = json.loads(backend.normalizer.__getstate__()).get("normalizers", [])
    return [step["type"] for step in steps] == ["Prepend", "Replace"]
