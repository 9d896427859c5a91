"""The back end for Ascend NPUs."""
