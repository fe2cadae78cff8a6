"""What requests may ask for, alone and together. docs/server.md states each of these."""

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 1_000_000  # Parsed, each takes some 70 bytes.
MAX_BODY_OBJECTS = 100_000  # Strings, arrays and objects, which are slower to parse than numbers.
MAX_BODY_SECONDS = 60
MAX_SEND_SECONDS = 60
MAX_IMAGE_PIXELS = 1_000_000  # over all images of a request; more are scaled down
MAX_CHOICES = 16  # `n`, times the prompts of a request
MAX_MESSAGES = 4096  # and as many parts in each
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20

# Large bodies share a budget, and so do large answers. Small ones never pay for them.
SMALL_BODY_BYTES = 64 << 10
BODY_BUDGET_BYTES = 64 << 20
SMALL_ANSWER_TOKENS = 8192
ANSWER_BUDGET_TOKENS = 1 << 21  # 16 choices that fill a context of 128K
