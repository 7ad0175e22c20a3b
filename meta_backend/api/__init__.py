"""The mesh, and what it compiles."""
