"""Training losses, weighted over the whole step so that micro-batches and ranks simply add."""
