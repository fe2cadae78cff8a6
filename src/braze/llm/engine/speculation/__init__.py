"""Speculative decoding: a step also computes drafted tokens, and keeps those that it would draw.

A draw depends only on its logits, its seed and its position. So drafts decide how many tokens a
step gives, and never which. Start reading at `speculator.py`.
"""
