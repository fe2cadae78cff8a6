"""What a model's sentence-transformers files say, in the layouts before and since its 5.4.

A setting that is not known here could change the result, so it is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from braze.errors import ArgumentError, ModelError, warn_once
from braze.llm.pooling.head import Activation, Mode, Similarity
from braze.llm.sources.files import read_json
from braze.llm.sources.modules import MODULES_FILE, TRANSFORMER_FILES, listed_modules

Task = Literal["feature-extraction", "sequence-classification", "text-generation"]

# In the order in which their results are joined.
_OLD_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These go to transformers, and not to the template.
_TEMPLATE_OPTIONS = {
    "chat_template",
    "continue_final_message",
    "max_length",
    "padding",
    "restore_suffix",
    "truncation",
}
_VLLM_MODES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}

_TorchActivation = Annotated[
    Activation,
    BeforeValidator(lambda name: name.split(".")[-1] if str(name).startswith("torch.") else name),
]
_Output = Literal["sentence_embedding", "scores"]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class _LoadArguments(_Settings):
    """Those that do not change the result."""

    trust_remote_code: Any = None
    attn_implementation: Any = None
    padding_side: Any = None
    dtype: Any = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))


class _Modality(_Settings):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Literal["flat", "structured"] = "flat"  # of a message's content


class _Processing(_Settings):
    chat_template: dict[str, Any] = {}  # its variables

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        if options := sorted(self.chat_template.keys() & _TEMPLATE_OPTIONS):
            raise ValueError(f"Braze does not support chat_template.{options[0]}")
        return self


def _arguments(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class TransformerSettings(_Settings):
    transformer_task: Task = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[Literal["text", "message"], _Modality] = {}
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: _Processing | None = None
    unpad_inputs: bool | None = None
    for_model: _LoadArguments | None = _arguments("model_kwargs", "model_args")
    for_config: _LoadArguments | None = _arguments("config_kwargs", "config_args")
    for_tokenizer: _LoadArguments | None = _arguments("processor_kwargs", "tokenizer_args")


class PoolingSettings(_Settings):
    width: Any = _arguments("embedding_dimension", "word_embedding_dimension")
    pooling_mode: Annotated[tuple[Mode, ...], Field(min_length=1)]
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _list_modes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        flagged = [mode for flag, mode in _OLD_MODE_FLAGS.items() if fields.get(flag)]
        modes = fields.get("pooling_mode") or flagged or "mean"
        rest = {name: value for name, value in fields.items() if name not in _OLD_MODE_FLAGS}
        return rest | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class DenseSettings(_Settings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: _TorchActivation = "Tanh"
    use_residual: bool = False
    module_input_name: _Output = "sentence_embedding"
    module_output_name: _Output | None = None


class LayerNormSettings(_Settings):
    dimension: PositiveInt


class NormalizeSettings(_Settings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class LogitScoreSettings(_Settings):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class ModelSettings(_Settings):
    versions: Any = _arguments("__version__")
    requirements: Any = None
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: _TorchActivation | None = None


class _PoolerConfig(_Settings):
    """vLLM's."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = _arguments(
        "pooling_type", "seq_pooling_type"
    )
    use_activation: bool | None = _arguments("use_activation", "normalize")


ModuleSettings = DenseSettings | LayerNormSettings | NormalizeSettings | LogitScoreSettings
_Kind = TypeVar("_Kind", bound=_Settings)
_MODULES: dict[str, type[ModuleSettings]] = {
    "Dense": DenseSettings,
    "LayerNorm": LayerNormSettings,
    "Normalize": NormalizeSettings,
    "LogitScore": LogitScoreSettings,
}


@dataclass(frozen=True)
class Pipeline:
    """All that stands between a text and its result, but for the transformer's own weights."""

    transformer: TransformerSettings
    model: ModelSettings
    modes: tuple[Mode, ...]
    include_prompt: bool = True
    modules: list[tuple[Path, ModuleSettings]] = field(default_factory=list)  # after the pooling
    normalizes: bool = False  # after those
    activation: Activation | None = None  # A reranker has one, and an embedding model none.

    @property
    def has_classifier(self) -> bool:
        """Whether the checkpoint's own classification head gives the score."""
        return self.transformer.transformer_task == "sequence-classification"


def read_pipeline(
    folder: Path, config: Mapping[str, Any], pooler_config: object, *, is_encoder: bool
) -> Pipeline:
    """`config` is what config.json holds, and `pooler_config` the caller's own choices."""
    chosen = _chosen(pooler_config)
    own_modes: tuple[Mode, ...] = ("cls",) if is_encoder else ("lasttoken",)
    if (folder / MODULES_FILE).exists():
        pipeline = _from_modules(folder, own_modes)
    elif is_classifier(config):
        pipeline = Pipeline(
            TransformerSettings(transformer_task="sequence-classification"),
            ModelSettings(model_type="CrossEncoder"),
            own_modes,
        )
    else:  # Each kind gets the default of the tool that it is usually run with.
        modes = ("mean",) if is_encoder else own_modes
        pipeline = Pipeline(
            TransformerSettings(), ModelSettings(), modes, normalizes=not is_encoder
        )
        if chosen.pooling_type is None:
            usual = "the mean of its tokens" if is_encoder else "its last token, normalised"
            warn_once(
                f"{folder} has no {MODULES_FILE} to say how it pools, so a text's embedding is "
                f'{usual}; pooler_config={{"pooling_type": ...}} chooses'
            )
    if pipeline.model.model_type == "CrossEncoder":
        activation = pipeline.model.activation_fn or _configured_activation(folder, config)
        pipeline = replace(pipeline, activation=activation)
    if chosen.pooling_type is not None:
        pipeline = replace(pipeline, modes=(_VLLM_MODES[chosen.pooling_type],))
    if chosen.use_activation is not None and pipeline.activation is None:
        return replace(pipeline, normalizes=chosen.use_activation)
    return replace(pipeline, activation="Identity") if chosen.use_activation is False else pipeline


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _from_modules(folder: Path, own_modes: tuple[Mode, ...]) -> Pipeline:
    path = folder / "config_sentence_transformers.json"
    model = _checked(ModelSettings, path, read_json(path, optional=True))
    if (name := model.default_prompt_name) is not None and name not in model.prompts:
        raise ModelError(f"{path}: default_prompt_name is {name!r}, which is not among its prompts")
    paths = [folder / name for name in TRANSFORMER_FILES]
    path = next(filter(Path.exists, paths), paths[0])
    transformer = _checked(TransformerSettings, path, read_json(path, optional=True))

    listed = [each for each in listed_modules(folder) if _name(each.type) != "Dropout"]
    second = {"feature-extraction": ["Pooling"], "text-generation": ["LogitScore"]}
    first = ["Transformer", *second.get(transformer.transformer_task, [])]
    names = [_name(each.type) for each in listed]
    later = set(names[len(first) :])
    if names[: len(first)] != first or listed[0].path or later - (_MODULES.keys() - {"LogitScore"}):
        raise ModelError(
            f"{folder / MODULES_FILE} lists {', '.join(names)}. Braze runs a Transformer that is "
            f"saved in the model's own folder{''.join(f', then {each}' for each in first[1:])}, "
            "and then any of Dense, LayerNorm and Normalize"
        )
    pipeline = Pipeline(transformer, model, own_modes)
    for name, module in zip(names[1:], listed[1:], strict=True):
        path = folder / module.path / "config.json"
        if name == "Pooling":
            pooling = _checked(PoolingSettings, path, read_json(path))
            pipeline = replace(
                pipeline, modes=pooling.pooling_mode, include_prompt=pooling.include_prompt
            )
        elif name == "Normalize" and module is listed[-1] and model.model_type != "CrossEncoder":
            _checked(NormalizeSettings, path, read_json(path, optional=True))
            pipeline = replace(pipeline, normalizes=True)
        else:
            fields = read_json(path, optional=name == "Normalize")
            pipeline.modules.append((path.parent, _checked(_MODULES[name], path, fields)))
    return pipeline


def _name(module_type: str) -> str:
    """The modules have moved between versions. Those of other packages keep their whole name."""
    is_known = module_type.startswith("sentence_transformers.")
    return module_type.rsplit(".", maxsplit=1)[-1] if is_known else module_type


def _configured_activation(folder: Path, config: Mapping[str, Any]) -> Activation:
    """Older cross-encoders name it in config.json."""
    section = config.get("sentence_transformers")
    name = section.get("activation_fn") if isinstance(section, dict) else None
    fields = {"activation_fn": name or config.get("sbert_ce_default_activation_function")}
    return _checked(ModelSettings, folder / "config.json", fields).activation_fn or "Sigmoid"


def _chosen(pooler_config: object) -> _PoolerConfig:
    try:
        return _PoolerConfig.model_validate({} if pooler_config is None else pooler_config)
    except ValidationError as error:
        raise ArgumentError(f"pooler_config: {_reason(error)}") from None


def _checked(kind: type[_Kind], path: Path, fields: dict[str, Any]) -> _Kind:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise ModelError(f"{path}: {_reason(error)}") from None


def _reason(error: ValidationError) -> str:
    first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"{name} is set to {first['input']!r:.80}, which Braze does not support"
    value = "" if first["type"] == "missing" else f" is {first['input']!r:.80}"
    return f"{name or 'it'}{value}: {first['msg']}"
