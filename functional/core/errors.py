"""The one exception for a user's mistake."""


class InputError(ValueError):
    """Something that the caller supplied is wrong. The message names it and says how to mend it."""
