"""One file a wire format. To add one, subclass `Protocol` or `Query`, and list it in `app.py`."""
