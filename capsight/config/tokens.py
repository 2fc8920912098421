"""The first four pieces of every vocabulary. Padding has no id: it is masked by length."""

UNKNOWN, START, END, MASK = range(4)
SPECIAL_PIECES = ("<unk>", "[SOS]", "[EOS]", "[MASK]")
