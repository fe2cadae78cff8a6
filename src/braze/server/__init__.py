"""An OpenAI-compatible HTTP server over `braze.llm`. Start reading at `app.py`."""
