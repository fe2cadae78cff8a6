"""OpenAI's and Anthropic's routes over `braze.llm`. Start reading at `app.py`."""
