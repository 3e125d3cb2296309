"""What one call may hold. docs/limits.md states each; those that an operator can change are in `settings`."""

HEAD_BYTES = 1 << 16
HEAD_SECONDS = 75
BODY_SECONDS = 120
UNREAD_SECONDS = 300
"""How long a client whose socket is full may read nothing."""
BODIES_IN_MEMORY = 16
"""How many times the largest body may be held at once, over all clients."""
SMALL_BODY_BYTES = 1 << 17
"""A body this small is never refused for lack of room, and is quick to read and to tokenise."""
CONTAINERS = 1_000_000
"""JSON arrays and objects, each of which takes some 20 times its text's size in memory."""
VALUES_INLINE = 1 << 14
"""Parsing more than this in the server's own process would hold the GIL for milliseconds."""
UNBUDGETED_BYTES = 1 << 17
"""A call that is estimated to take no more never waits for the memory budget."""
NUMBERS_INLINE = 4096
"""Writing out more than this on the event loop would hold up other clients' streams."""

PROMPTS = 2048
SAMPLES = 256
SEQUENCES = 4096
"""Prompts times samples."""
CALL_TOKENS = 1 << 23
"""Prompt tokens times samples."""
CALL_LOGPROBS = 1 << 21
"""Prompt tokens times samples times the logprobs reported for each."""
UNSTREAMED_NUMBERS = 1 << 22
"""Generated tokens and their logprobs, in a reply that is not streamed and so is held whole."""
TEXT_CHARACTERS = 1 << 20
CHARACTERS_PER_TOKEN = 16
"""A text may be longer than `TEXT_CHARACTERS` if it has at most this many characters for each token of context."""

MESSAGES = 10_000
STOP_STRINGS = 64
BAD_WORDS = 1024
STOP_CHARACTERS = 1024
TOKEN_IDS_LISTED = 1 << 19
TOOLS = 512
GRAMMAR_CHARACTERS = 1 << 18
REQUEST_ID_CHARACTERS = 256
CACHE_SALT_CHARACTERS = 1024

STORED_RESPONSE_BYTES = 1 << 27
"""What `previous_response_id` can refer to, as JSON, over all clients."""

IMAGES = 64
CALL_PIXELS = 1 << 28
IMAGE_BYTES = 20 << 20
IMAGE_SECONDS = 10
IMAGE_REDIRECTS = 3
