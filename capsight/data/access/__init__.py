"""What the readers stand on: places, text, JSON, tables and archives, all as streams."""
