"""How much a request may hold. docs/reliability.md lists these with those in runtime/limits.py."""

BODY_BYTES = 32 << 20
BODIES_BYTES = 64 << 20  # Of all requests in flight.
SMALL_BODY_BYTES = 64 << 10  # These do not count, so that a Stop never waits.
SMALL_REQUESTS = 512  # In flight, of each kind that is not an answer.
ATTACHMENT_BYTES = 20 << 20
HEADER_BYTES = 16384  # Sanic's ceiling
JSON_DEPTH = 64
JSON_VALUES = 250_000
MESSAGES = 10_000
TOOLS = 512
STOP_STRINGS = 256
STOP_LENGTH = 1000
BANNED_STRINGS = 1024
CHOICES = 16
PROMPTS = 64
LOGPROBS = 20
EMBEDDING_INPUTS = 2048
TOKENIZE_CHARACTERS = 1 << 20
STORED_RESPONSES = 4096  # For everyone together, like the bytes.
STORED_RESPONSE_BYTES = 64 << 20
TEMPORARY_CHAT_BYTES = 64 << 20  # For each person.
KEYS_A_PERSON = 20  # Of those that they add themselves.

PICTURE_PIXELS = 64_000_000
DOCUMENT_PAGES = 1_000
DOCUMENT_CHARACTERS = 2_000_000
ALL_DOCUMENTS_CHARACTERS = 4_000_000  # In one request.
UNPACKED_BYTES = 256 << 20  # Of a format that is an archive.
LIBRARY_FILE_BYTES = 100 << 20  # In a folder. An upload is an attachment's size.
LIBRARIES_A_PERSON = 20  # Of those that they make themselves.
DECODER_BYTES = 1 << 30  # Of address space, for the process that decodes files.
DECODER_SECONDS = 30.0  # Of processor time for one file, so that a busy server calls none damaged.

UNWATCHED_SECONDS = 1800  # A stored chat's answer goes on this long with no device showing it.
TEMPORARY_CHAT_SECONDS = 3600  # After the last device has left it.
SCAN_SECONDS = 15  # Between looks at a library's folder.
HEADER_SECONDS = 30
BODY_SECONDS = 60
SEND_SECONDS = 60
HEARTBEAT_SECONDS = 5
SILENT_LOAD_SECONDS = 2  # A stream whose model takes longer to load opens, and later errors come in it.
