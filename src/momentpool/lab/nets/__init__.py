"""The built-in architectures and adapters for user-defined models, with the pooling selected by name."""
