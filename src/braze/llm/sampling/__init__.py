"""How a sequence picks its tokens."""
