"""The accuracy study: poolings in models with batch norm. docs/accuracy.md describes the method."""
