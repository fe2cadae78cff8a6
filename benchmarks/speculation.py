"""Decoding with drafts against decoding without, on answers of several kinds.

The engines take turns every few tokens. Time runs from the first token, and includes the draft
model's prefill and the recording of graphs. No prior or threshold was fitted on these prompts.
"""

import argparse
import time
from dataclasses import replace

import braze
from benchmarks.harness import describe_machine, positive
from benchmarks.llm.models import checkpoint

_CODE = """```python
def summarise_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["quantity"] * order["unit_price"]
        amount -= order.get("discount", 0)
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [(customer, round(total * (1 + tax_rate), 2)) for customer, total in ranked]
```"""
_SCRIPT = """```javascript
async function loadProfile(userId) {
  var response = await fetch(`/api/users/${userId}`);
  if (!response.ok) {
    throw new Error(`Request failed with status ${response.status}`);
  }
  var profile = await response.json();
  var name = `${profile.firstName} ${profile.lastName}`.trim();
  document.querySelector("#profile-name").textContent = name;
  return profile;
}
```"""
_NOTICE = (
    "The swimming pool will be closed from Monday while the filters is replaced. Members who has "
    "already paid for lessons can move them to another week, or ask for a refund at the front "
    "desk. The gym and the sauna stays open as usual, but the changing rooms on the ground floor "
    "will be used by the builders, so please use the ones upstairs. We are sorry for the trouble, "
    "and we hopes to see you in the water again before the end of the month."
)
_LETTER = (
    "Dear Mr. Okafor, thank you for your letter about the oak tree beside your garage. Our "
    "surveyor visited on Tuesday and found that the roots have not reached the foundations. "
    "However, two of the larger branches are dead and could fall in a storm. We will send a team "
    "to remove them on Tuesday next week. Please move your car before eight in the morning, and "
    "keep the side gate unlocked so that the team can reach the garden."
)
EDITS = [
    f"Rename `totals` to `sums` in this function, and give the whole function.\n\n{_CODE}",
    f"Replace `var` with `const` in this code, and give the whole code.\n\n{_SCRIPT}",
    f"Correct the grammar of this notice. Give only the corrected notice.\n\n{_NOTICE}",
    f"Repeat this letter, but with Friday in place of Tuesday.\n\n{_LETTER}",
]
_TOPICS = (
    "tides, sourdough bread, the printing press, bird migration, compound interest, volcanoes, "
    "jazz, sleep, the Silk Road, solar panels, chess openings, coral reefs, origami, glaciers, "
    "beekeeping, the telegraph"
)
FREE = [f"Tell me about {topic}, in a few paragraphs." for topic in _TOPICS.split(", ")]
_FIELDS = "full_name", "place_of_birth", "main_occupation", "best_known_work", "native_language"
_PERSON = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in _FIELDS},
    "required": list(_FIELDS),
    "additionalProperties": False,
}
_TURN_TOKENS = 8


def decode(
    llms: list[braze.LLM], prompts: list[str], params: braze.SamplingParams
) -> tuple[int, list[float]]:
    """The tokens of one batch, and the seconds that each engine took for them."""
    batches = []
    for llm in llms:
        chats = (llm.prepare_chat([{"role": "user", "content": each}]) for each in prompts)
        batches.append([llm.new_request(chat, params).sequences[0] for chat in chats])
        llm.engine.add(batches[-1])
        while not all(each.generated for each in batches[-1]):
            llm.engine.step(offline=True)
    untimed = [sum(each.generated for each in batch) for batch in batches]
    seconds, goal = [0.0] * len(llms), 0
    while any(llm.engine.queued for llm in llms):
        goal += _TURN_TOKENS
        for place, (llm, batch) in enumerate(zip(llms, batches, strict=True)):
            began = time.perf_counter()
            while any(each.generated < goal and not each.finish_reason for each in batch):
                llm.engine.step(offline=True)
            seconds[place] += time.perf_counter() - began
    answers = [[each.token_ids for each in batch] for batch in batches]
    if any(each != answers[0] for each in answers):
        raise RuntimeError("Drafts have changed an answer.")
    total = sum(each.generated for each in batches[0])
    # A prefill of several steps gives early sequences a start, and not the same on each engine.
    scales = [(total - untimed[0]) / (total - each) for each in untimed]
    return total - untimed[0], [x * scale for x, scale in zip(seconds, scales, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1.7b")
    parser.add_argument("--draft", default="135m")
    parser.add_argument("--tokens", type=positive, default=128, help="the most in an answer")
    parser.add_argument("--prompts", type=positive, default=4, help="for each row")
    parser.add_argument("--rows", default="", help="only those whose name has this in it")
    options = parser.parse_args()

    greedy = braze.SamplingParams(max_tokens=options.tokens, temperature=0)
    short = replace(greedy, max_tokens=max(options.tokens // 2, 2))
    edits, free = ([[each] for each in kind[: options.prompts]] for kind in (EDITS, FREE))
    form = braze.StructuredOutputsParams(json=_PERSON)
    workloads = {
        "Editing code and prose": (edits, greedy),
        "Free text": (free, greedy),
        "Sampled text, temperature 0.7": (free[:2], replace(short, temperature=0.7, seed=0)),
        "16 sequences of free text": ([FREE], replace(short, ignore_eos=True)),
        "JSON to a schema": ([["Describe Ada Lovelace."]], replace(short, structured_outputs=form)),
    }
    llms = [
        braze.LLM(
            checkpoint(options.model), device="cpu", kv_cache_tokens=4096, speculative_config=x
        )
        for x in ({"method": "none"}, None, {"model": checkpoint(options.draft)})
    ]
    print(describe_machine(["torch"]), f"Weights in {llms[0].quantization}.\n")
    print("| Work | Plain, tokens/s | Default, times that | With the draft model |")
    print("| --- | ---: | ---: | ---: |")
    for name, (batches, params) in workloads.items():
        if options.rows in name:
            counts, times = zip(*(decode(llms, each, params) for each in batches), strict=True)
            plain, *others = map(sum, zip(*times, strict=True))
            figures = [f"{sum(counts) / plain:.1f}", *(f"{plain / each:.2f}" for each in others)]
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
