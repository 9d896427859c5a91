"""Decision models: lettered questions about evidence, answered with a distribution over their options."""
