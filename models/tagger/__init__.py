"""The tagger family: calibrated labels in one or several columns, from a published tower."""
