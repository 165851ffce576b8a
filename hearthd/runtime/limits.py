"""What one request may cost to prepare and constrain. docs/reliability.md lists these for users."""

# Past this many tokens, a prompt that is already too long for the context is not counted to its end.
EXACT_COUNT_TOKENS = 16_384
EXACT_COUNT_CHARACTERS = 200_000
EXACT_COUNT_MESSAGES = 1_000
RENDER_SECONDS = 10.0  # Some templates take quadratic time in the number of messages.

SCHEMA_BYTES = 256 * 1024  # One schema, as compact JSON.
SUBSCHEMAS = 5_000
PATTERN_CHARACTERS = 2_000
BARE_STRING_COUNT = 64  # maxLength of a string that ends at plain text. More would exhaust STEP_FUEL.
# llguidance follows references on the C stack. This bounds the nesting that a schema or grammar can reach
# that way: the sum, over all that is referred to, of the depth of the deepest reference to it.
REFERENCE_DEPTH = 2_000
COMPILE_STACK_BYTES = 256 * 1024 * 1024  # Address space only. Many times what that depth needs.
TOOLS_BYTES = 2 * 1024 * 1024  # All the tools of a request.
PERMUTED_MEMBERS = 6  # Any order with no repeats takes a rule for each subset of an object's properties.
PERMUTED_RULES = 4_000  # A larger grammar gets no such rules: llguidance has room for 65,000 symbols.
GRAMMAR_CHARACTERS = 64 * 1024
GRAMMAR_DEPTH = 24  # Nested brackets in GBNF.
GRAMMAR_REPEATS = 4_000  # Uses of `?`, `*`, `+` and `{m,n}`.
GRAMMAR_COUNT = 100_000  # The largest number in `{m,n}`.
BANNED_CHARACTERS = 1_000  # One banned string.

# llguidance's own measures of work, for compiling and for one token's mask.
COMPILE_FUEL = 1_000_000
GRAMMAR_SYMBOLS = 500_000
STEP_FUEL = 500_000
STEP_ITEMS = 2_000_000
ROW_ITEMS = 20_000
LEXER_STATES = 100_000

VALIDATION_SECONDS = 1.0  # Processor time, for a finished answer.
MASK_SECONDS = 0.5  # Processor time. A grammar that needs more fails its own answer.
# How far ahead, and for how long, to look for text that a grammar forces.
FORCED_BYTES = 64
FORCED_SECONDS = 0.05
CACHED_GRAMMARS = 16

ALL_PICTURES_SECONDS = 60.0  # After this, a request starts on no further picture.
