"""Runs any decoder through its implementation in transformers, which these modules import."""
