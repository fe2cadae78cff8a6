"""How a sequence picks its next token."""
