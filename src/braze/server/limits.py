"""What requests may ask for, alone and together. docs/http-api.md states each of these."""

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 1_000_000  # Parsed, each takes some 70 bytes.
MAX_BODY_OBJECTS = 100_000  # Strings, arrays and objects, which are slower to parse than numbers.
MAX_BODY_SECONDS = 60
MAX_SEND_SECONDS = 60
PING_SECONDS = 15
MAX_IMAGE_PIXELS = 1_000_000  # over all images of a request; more are scaled down
MAX_CHOICES = 16  # `n`. A request with more sequences than this is a batch.
MAX_BATCH_CHOICES = 2048  # `n`, times the prompts of a request
MAX_MESSAGES = 4096  # and as many parts in each
MAX_TOOLS = 1000
MAX_SCHEMA_BYTES = 1 << 20  # of all tools, or of the answer's schema or grammar, as JSON
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # in `logit_bias` or `allowed_token_ids`; and words in `bad_words`
MAX_TOKENIZED = 1 << 18  # by the routes that only tokenise or count, if the context is shorter
MAX_TRUNCATED_BYTES = 1 << 20  # of a request that truncates, since all of it is tokenised

# Large bodies share a budget, and so do batches and large answers. Small ones never pay for them.
SMALL_BODY_BYTES = 64 << 10
BODY_BUDGET_BYTES = 64 << 20
BATCH_BUDGET_TOKENS = 1 << 22  # of their prompts, once for each choice
SEQUENCE_COST_TOKENS = 256  # The least that a prompt counts for.
LISTED_COST_TOKENS = 16  # Each prompt has its own copy of `logit_bias` and the like.
SMALL_ANSWER_TOKENS = 8192
ANSWER_BUDGET_TOKENS = 1 << 21  # 16 choices that fill a context of 128K
