"""What surrounds train.py's loop: its state, objectives, measurements, logs and checkpoints."""
