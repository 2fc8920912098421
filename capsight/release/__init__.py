"""From many runs to one trusted model: comparison, promotion and lineage."""
