"""From config.py and the flags to a complete plan of a run."""
