"""The size of a step, which every buffer is made for."""

MAX_STEP_TOKENS = 512
MAX_STEP_SEQUENCES = 64
