"""The size of a step, which every buffer is made for."""

MAX_STEP_TOKENS = 512
MAX_STEP_SEQUENCES = 64
MAX_STEP_SCORES = 128  # of a step's prompt tokens that each keep a row of logits
