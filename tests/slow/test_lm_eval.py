"""lm-eval scores a local task through the server as it does through transformers."""

import json
import random

import datasets
import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from braze import LLM
from tests.llm.checkpoints import REAL_MODEL
from tests.server.serving import NAME, TEXT, serving_model

pytestmark = pytest.mark.model

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Iceland": "Reykjavík", "Kenya": "Nairobi",
    "Peru": "Lima", "Canada": "Ottawa", "Egypt": "Cairo", "Norway": "Oslo",
    "Australia": "Canberra", "Brazil": "Brasília", "Turkey": "Ankara", "Vietnam": "Hanoi",
    "Poland": "Warsaw", "Chile": "Santiago", "Nigeria": "Abuja", "Spain": "Madrid",
    "Moldova": "Chișinău", "Bhutan": "Thimphu", "Togo": "Lomé", "Italy": "Rome",
    "Mongolia": "Ulaanbaatar", "Ghana": "Accra", "Cuba": "Havana", "Malta": "Valletta",
    "Eritrea": "Asmara", "Laos": "Vientiane", "Belize": "Belmopan", "Fiji": "Suva",
    "Latvia": "Riga", "Oman": "Muscat", "Benin": "Porto-Novo", "Palau": "Ngerulmud",
    "Burundi": "Gitega", "Tuvalu": "Funafuti", "Greece": "Athens", "Ireland": "Dublin",
}  # fmt: skip


def task():
    rng, items = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = [capital, *rng.sample(sorted(set(CAPITALS.values()) - {capital}), 3)]
        rng.shuffle(choices)
        items.append({"country": country, "choices": choices, "label": choices.index(capital)})
    return {
        "task": "capitals",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(items)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def evaluate(model):
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(model, tasks=[task()], task_manager=manager, bootstrap_iters=0)
    samples = sorted(report["samples"]["capitals"], key=lambda sample: sample["doc_id"])
    scores, greedy = zip(
        *(each for sample in samples for each in sample["filtered_resps"]), strict=True
    )
    metrics = report["results"]["capitals"]
    return scores, greedy, (metrics["acc,none"], metrics["acc_norm,none"])


def test_local_completions_scores_as_the_hf_backend_does(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    expected = evaluate(HFLM(REAL_MODEL, dtype="float32", device="cpu", batch_size=16))
    with LLM(REAL_MODEL, quantization="none", device="cpu") as llm, serving_model(llm) as server:
        url = server.url + TEXT
        client = LocalCompletionsAPI(base_url=url, model=NAME, tokenizer=REAL_MODEL, batch_size=64)
        scores, greedy, metrics = evaluate(client)
    worst = max(abs(ours - theirs) for ours, theirs in zip(scores, expected[0], strict=True))
    print(json.dumps({"scores": len(scores), "worst": worst, "acc": [metrics, expected[2]]}))
    assert len(scores) == 4 * len(CAPITALS)
    assert worst < 0.02  # Our keys and values are float16.
    assert (greedy, metrics) == expected[1:]
