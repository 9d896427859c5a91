"""Where each leaf lives, and how its shards are gathered."""
