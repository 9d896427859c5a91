"""The trainer. `trainer.train` is a whole run, and `train_step.Stepper` is its step alone, with no files."""
