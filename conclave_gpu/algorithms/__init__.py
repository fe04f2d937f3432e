"""Backend-independent algorithms, written against a backend's array namespace and primitives."""
