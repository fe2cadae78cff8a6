"""Embedding and reranking models. Start reading at `pooler.py`."""
