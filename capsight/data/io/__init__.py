"""Files, archives and tables, on this machine or behind a URL."""
