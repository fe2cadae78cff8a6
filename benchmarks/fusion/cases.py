"""The models under test, with their inputs. OpenVINO's environment imports this too."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

ENGLISH = Path(__file__).parents[1] / "llm" / "english.txt"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NEW_TOKENS = 24
GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: Callable[[int], Inputs]
    """The keyword arguments of a turn. Turns from 0 up are timed, and those below warm up."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The options of `generate`, for a model that runs through it."""

    def call(self, model: Any, inputs: Inputs) -> torch.Tensor:
        """The tokens, or else the first output, of any version of the model."""
        if self.generation:
            return model.generate(**inputs, **self.generation)
        result = model(**inputs)
        return result if isinstance(result, torch.Tensor) else result[0]


def pretrained(kind: str, repository: str) -> nn.Module:
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)


def texts(repository: str, lengths: Callable[[int], list[int]]) -> Callable[[int], Inputs]:
    """Passages of English with these numbers of tokens, padded on the right to the longest."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    words = ENGLISH.read_text().split()

    def inputs(turn: int) -> Inputs:
        draw, rows = random.Random(str(turn)), []
        for length in lengths(turn):
            start = draw.randrange(len(words) - length)
            passage = " ".join(words[start : start + length])
            rows.append(tokenizer(passage, truncation=True, max_length=length).input_ids)
        return dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    return inputs


def encoder(repository: str, *lengths: int, kind: str = "AutoModel") -> Case:
    return Case(pretrained(kind, repository), texts(repository, lambda _: list(lengths)))


def changing_texts() -> Case:
    """One to four texts of 5 to 120 tokens, as a service would see them."""

    def lengths(turn: int) -> list[int]:
        draw = random.Random(f"lengths {turn}")
        return [draw.randint(5, 120) for _ in range(draw.randint(1, 4))]

    return Case(pretrained("AutoModel", MINILM), texts(MINILM, lengths))


def prompt_length(turn: int) -> int:
    """From 8 to 48, and different on any 41 turns in a row."""
    return 8 + (12 + 17 * turn) % 41


def unseen_prompt_length(turn: int) -> int:
    """No step of a timed turn has a length of cache that any step before it had."""
    return 8 + turn % 8 if turn < 0 else 16 + NEW_TOKENS * (turn + 1)


def generator(kind: str, repository: str, length: Callable[[int], int] = prompt_length) -> Case:
    model = pretrained(kind, repository)
    options = GREEDY | {"pad_token_id": model.generation_config.pad_token_id or 0}
    return Case(model, texts(repository, lambda turn: [length(turn)]), options)


def noise(turn: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(turn))


def whisper(repository: str) -> Case:
    """Whisper pads all sound to 30 s, so the length that changes is that of the text before."""
    processor = transformers.AutoProcessor.from_pretrained(repository)
    words = ENGLISH.read_text().split()

    def inputs(turn: int) -> Inputs:
        sound = 0.1 * noise(turn, 80_000).numpy()
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        before = processor.get_prompt_ids(" ".join(words[100:150]), return_tensors="pt")
        return {"input_features": features, "prompt_ids": before[: prompt_length(turn)]}

    options = GREEDY | {"language": "en", "task": "transcribe"}
    return Case(pretrained("AutoModelForSpeechSeq2Seq", repository), inputs, options)


def pictures(model: nn.Module) -> Case:
    """Crops of a photograph, since noise says little of int8's error."""
    from sklearn.datasets import load_sample_image

    photograph = (torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1) / 255 - 0.45) / 0.23

    def inputs(turn: int) -> Inputs:
        top, left = (random.Random(str(turn)).randrange(x - 224) for x in photograph.shape[1:])
        crop = photograph[None, :, top : top + 224, left : left + 224]
        return {"pixel_values": crop.contiguous()}

    return Case(model, inputs)


def classifier(repository: str) -> Case:
    return pictures(pretrained("AutoModelForImageClassification", repository))


def from_config(config: transformers.PretrainedConfig) -> Case:
    """Random weights, with batch norms that have seen data, so that no activation dies away."""
    case = pictures(transformers.AutoModelForImageClassification.from_config(config))
    for module in case.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        case.model.train()(**case.inputs(0))
    return case


def wav2vec2() -> Case:
    model = pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    return Case(model, lambda turn: {"input_values": noise(turn, 1, 32_000)})


def mlp() -> Case:
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return Case(nn.Sequential(*layers), lambda turn: {"input": noise(turn, 8, 64)})


def lstm() -> Case:
    model = nn.LSTM(128, 256, num_layers=2, batch_first=True)
    return Case(model, lambda turn: {"input": noise(turn, 4, 50, 128)})


causal = functools.partial(generator, "AutoModelForCausalLM")
seq2seq = functools.partial(generator, "AutoModelForSeq2SeqLM")
MAIN: dict[str, Callable[[], Case]] = {
    "minilm-1x24": lambda: encoder(MINILM, 24),
    "minilm-3x100": lambda: encoder(MINILM, 100, 71, 38),
    "dinov2-small": lambda: pictures(pretrained("AutoModel", "facebook/dinov2-small")),
    "resnet-50": lambda: classifier("microsoft/resnet-50"),
    "gpt2": lambda: causal("openai-community/gpt2"),
    "t5-small": lambda: seq2seq("google-t5/t5-small"),
    "whisper-tiny": lambda: whisper("openai/whisper-tiny"),
}
OTHERS: dict[str, Callable[[], Case]] = {
    "distilbert-1x128": lambda: encoder("distilbert/distilbert-base-uncased", 128),
    "bert-base-2x64": lambda: encoder("google-bert/bert-base-uncased", 64, 41),
    "roberta-base-1x32": lambda: encoder("FacebookAI/roberta-base", 32),
    "mpnet-base-2x64": lambda: encoder("sentence-transformers/all-mpnet-base-v2", 64, 41),
    "e5-small-4x48": lambda: encoder("intfloat/e5-small-v2", 48, 40, 23, 12),
    "ms-marco-4x64": lambda: encoder(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        *(64, 57, 44, 30),
        kind="AutoModelForSequenceClassification",
    ),
    "vit-base": lambda: classifier("google/vit-base-patch16-224"),
    "resnet-18": lambda: classifier("microsoft/resnet-18"),
    "wav2vec2-base": wav2vec2,
    "distilgpt2": lambda: causal("distilbert/distilgpt2", unseen_prompt_length),
    "flan-t5-small": lambda: seq2seq("google/flan-t5-small"),
    "smollm2-135m": lambda: causal("HuggingFaceTB/SmolLM2-135M-Instruct"),
}
# Those with little to gain, where any cost of fusion shows.
HARD: dict[str, Callable[[], Case]] = {
    "mlp": mlp,
    "lstm": lstm,
    "mobilenet-v2": lambda: from_config(transformers.MobileNetV2Config(num_labels=1000)),
    "convnext-tiny": lambda: from_config(transformers.ConvNextConfig(num_labels=1000)),
    "minilm-stream": changing_texts,
}
CASES = MAIN | OTHERS | HARD


def load(name: str) -> Case:
    """A new copy of the model, in fp32 and in eval mode, with the same weights every time."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.inference_mode(False):
        case = CASES[name]()
    case.model.eval()
    return case
