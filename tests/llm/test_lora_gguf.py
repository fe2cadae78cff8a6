"""An adapter is trained on transformers' layout, whose query and key rows GGUF permutes."""

from braze import LLM
from tests.llm.adapters import peft_logits, write_adapter
from tests.llm.checkpoints import mean_kl, random_tokens
from tests.llm.gguf_files import Type, family


def test_a_gguf_file_of_mixed_types_takes_an_adapter(tmp_path):
    file, base = family(tmp_path / "folder", "llama")
    for stored, tensor in list(file.tensors.items()):
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "attn_v" not in stored:
            file.quantize(stored, Type.Q8_0)
    lora, tokens = write_adapter(tmp_path / "lora", base), random_tokens(40)
    expected = peft_logits(base, lora, tokens)
    with LLM(file.write(tmp_path / "model.gguf"), device="cpu") as llm:
        error = mean_kl(expected, llm.logits(tokens, lora_request=lora))
        assert error < mean_kl(expected, llm.logits(tokens)) / 100
