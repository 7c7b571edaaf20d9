"""Training of a single run: batches, optimizers, steps, evaluation, checkpoints and device setup."""
