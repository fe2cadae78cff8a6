"""A chat's reply: its reasoning, content and tool calls. Start reading at `formats.py`."""
