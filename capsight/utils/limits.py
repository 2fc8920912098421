"""What capsight refuses to read, so that one odd file cannot exhaust a machine."""

MAX_PIXELS = 100_000_000
MAX_SIDE = 1_000_000
"""Each row of an image costs memory of its own, however short it is."""
MAX_DECODED_BYTES = 2**30
"""The decoded size of an image with many bands or pages."""
MAX_CAPTION_CHARACTERS = 10_000
MAX_RECORD_BYTES = 256 * 2**20
"""One image, archive member or compressed block."""
MAX_LINE_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
MAX_CELLS = 20_000_000
"""The cells of a sheet, up to its last row and column."""
MAX_CLASSES = 1_000_000
MAX_FILES_IN_A_PATTERN = 1_000_000
MAX_YAML_VALUES = 100_000
MAX_REQUEST_BYTES, MAX_REQUEST_DEPTH, MAX_REQUEST_ROWS = 32 * 2**20, 16, 1024
"""The limits of a served model."""
MAX_SERVED_BEAM_SIZE = 20
MAX_SERVED_PROMPTS = 10_000
"""Labels times templates."""
MAX_RESULTS = 1000
"""`top` plus `offset`, in a request to the search service."""
MAX_REQUESTS_AT_ONCE, MAX_BYTES_AT_ONCE = 128, 256 * 2**20

TOO_LARGE = f"it is over the limit of {MAX_RECORD_BYTES // 2**20} MiB for one record"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
