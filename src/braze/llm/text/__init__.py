"""Text in and out: the tokenizer, the chat template and the detokeniser."""
