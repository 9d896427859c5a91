"""What the tests give to --reward."""

import os
import signal


def even_share(completion_ids, trainer_state, **_):
    if os.environ.get("KILLED_AT") == str(trainer_state.global_step):
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def fragile(completion_ids, number, trainer_state, **_):
    if os.environ.get("BROKEN") and trainer_state.global_step == 1 and 3 in number:
        raise KeyError("no such sum")
    return even_share(completion_ids, trainer_state)
