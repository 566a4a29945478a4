"""One run: its protocol, loop, evaluation and checkpoints."""
