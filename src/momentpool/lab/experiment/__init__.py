"""Plans an experiment, distributes its runs among ranks, and stores them in a resumable output directory."""
