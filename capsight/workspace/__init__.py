"""A workspace: its creation, its local servers, and the doctor."""
