"""The implementation of `convert`: replacing pooling modules, and rewriting max-pool calls in a model's methods."""
