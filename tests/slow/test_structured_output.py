"""A real model's sampled answers are valid under their schemas."""

import json

import pytest

from braze import LLM, SamplingParams, StructuredOutputsParams
from tests.llm.checkpoints import REAL_MODEL
from tests.llm.schemas import SCHEMAS, validate


@pytest.mark.model
def test_200_sampled_answers_under_20_schemas_validate():
    chats, params = [], []
    for topic, schema in SCHEMAS.items():
        shown = schema.model_json_schema() if isinstance(schema, type) else schema
        chats.append([{"role": "user", "content": f"Give {topic} as JSON: {json.dumps(shown)}"}])
        structure = StructuredOutputsParams(json=schema)
        params.append(
            SamplingParams(n=10, temperature=1, max_tokens=256, structured_outputs=structure)
        )
    with LLM(REAL_MODEL, seed=0) as llm:
        results = llm.chat(chats, params)
    ended = []
    for schema, result in zip(SCHEMAS.values(), results, strict=True):
        texts = [each.text for each in result.outputs if each.finish_reason == "stop"]
        for text in texts:
            validate(text, schema)
        ended.append(len(texts))
    print(f"{sum(ended)} of {10 * len(ended)} answers ended by themselves: {ended}")
    assert min(ended) > 0
    assert sum(ended) > 150
