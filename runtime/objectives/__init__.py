"""What a run learns: the protocol of an objective, and the objectives that come with deltafold."""
