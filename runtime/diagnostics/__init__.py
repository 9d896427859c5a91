"""What a machine can run, and what a run would need."""
