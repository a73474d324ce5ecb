"""Models on disk: our checkpoints, LoRA adapters, other people's models, and exports."""
