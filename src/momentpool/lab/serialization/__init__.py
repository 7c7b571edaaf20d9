"""The stored file formats and their versions."""
