"""A family of models with its own wiring, and a backend."""
