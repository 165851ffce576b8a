"""What one request may cost the chat layer. docs/tools.md lists these for users."""

# Past this many tokens, a prompt that is already too long for the context is not counted to its end.
EXACT_COUNT_TOKENS = 16_384
EXACT_COUNT_CHARACTERS = 200_000
RENDER_SECONDS = 10.0  # Some templates take quadratic time in the number of messages.

SCHEMA_BYTES = 256 * 1024  # One schema, as compact JSON.
SCHEMA_REFERENCES = 256  # Different `$ref` targets in one schema: llguidance follows them on the C stack.
TOOLS_BYTES = 2 * 1024 * 1024  # All the tools of a request.
GRAMMAR_CHARACTERS = 128 * 1024
GRAMMAR_DEPTH = 64  # Nested brackets in GBNF.
GRAMMAR_REPEATS = 100_000  # The largest number in `{m,n}`.
BANNED_CHARACTERS = 1_000  # One banned string.

# llguidance's own measures of work, for compiling and for one token's mask.
COMPILE_FUEL = 4_000_000
GRAMMAR_SYMBOLS = 500_000
STEP_FUEL = 500_000
STEP_ITEMS = 2_000_000
LEXER_STATES = 100_000

CACHED_GRAMMARS = 16
