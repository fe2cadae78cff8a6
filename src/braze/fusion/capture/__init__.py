"""Capture: seeing each PyTorch call, and queueing it behind a pending tensor."""
