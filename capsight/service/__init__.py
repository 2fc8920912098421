"""`capsight serve`: a model and its index behind HTTP routes and a page."""
