"""The time that adapting a frozen tower takes on a CPU."""
