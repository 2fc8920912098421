"""Each thing that a user can do, once. The commands and the flows call these."""
