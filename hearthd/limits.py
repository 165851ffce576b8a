"""How much a request may hold. docs/reliability.md lists these with those in runtime/limits.py."""

BODY_BYTES = 32 << 20
BODIES_BYTES = 64 << 20  # Of all requests in flight.
SMALL_BODY_BYTES = 64 << 10  # Smaller bodies are outside BODIES_BYTES, so that a Stop never waits.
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
SPREADSHEET_CELLS = 250_000  # With a value. Each takes over a kilobyte while it is read.
ALL_DOCUMENTS_CHARACTERS = 4_000_000  # In one request.
UNPACKED_BYTES = 256 << 20  # Of a format that is an archive.
LIBRARY_FILE_BYTES = 100 << 20  # In a folder. An upload is an attachment's size.
LIBRARIES_A_PERSON = 20  # Of those that they make themselves.
DECODER_BYTES = 1 << 30  # Of address space, for the process that decodes files.
DECODER_SECONDS = 30.0  # Of processor time for one file, so that a busy server does not call it damaged.
OCR_SECONDS = 480  # Of processor time for a page. It is long, so that a slow board can finish one.
OCR_PIXELS = 4_000_000  # A4 at about 200 dots an inch.
OCR_BYTES = 640 << 20  # What the process for OCR holds at most. It starts only if the models leave that much.
OCR_ADDRESS_BYTES = 3 << 30
AUDIO_BYTES = 512 << 20  # Of an app's recording, which goes to the disk as it arrives.
AUDIO_SECONDS = 3 * 3600
UTTERANCE_SECONDS = 120  # From the page's microphone, or from Home Assistant.
AUDIO_DECODER_SECONDS = 120  # Of processor time for one recording.
RECORDINGS_A_PERSON = 4  # At once, in or out. More wait.
SPEECH_CHARACTERS = 20_000

UNWATCHED_SECONDS = 1800  # A stored chat's answer goes on this long with no device showing it.
TEMPORARY_CHAT_SECONDS = 3600  # After the last device has left it.
FOLDER_SECONDS = 20  # To read one file from a library's folder, when someone opens a source.
SCAN_SECONDS = 15  # Between quick looks at a library's folder.
HEADER_SECONDS = 30
BODY_SECONDS = 60
SEND_SECONDS = 60
HEARTBEAT_SECONDS = 5
# If a model takes longer than this to load, the stream opens anyway, and later errors are sent inside it.
SILENT_LOAD_SECONDS = 2
