"""Run: carrying out a queue's plans, and replaying them when it recurs."""
