"""The trainer. `trainer.train` is a whole run, and `stepper.Stepper` is its step alone, with no files."""
