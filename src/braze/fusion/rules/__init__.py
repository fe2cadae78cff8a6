"""What each PyTorch call means: its result's layout, and its arithmetic as an `expr`."""
