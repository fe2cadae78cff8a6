"""Requests in, tokens out. Start reading at `loop.py`: a step is schedule, run, apply."""
