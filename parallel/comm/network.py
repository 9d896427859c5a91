"""Environment variables that ranks need to find each other. One that the user has set is left alone."""

import os
import socket
from datetime import timedelta

_INTERFACE_VARIABLES = {"npu": "HCCL_SOCKET_IFNAME", "cuda": "NCCL_SOCKET_IFNAME"}
_SHORTEST_HCCL_WAIT, _LONGEST_HCCL_WAIT = 120, 7200  # seconds


def set_network_defaults(device_type: str, timeout: timedelta) -> None:
    if device_type == "npu":  # HCCL ignores the process group's timeout while it connects
        seconds = min(max(int(timeout.total_seconds()), _SHORTEST_HCCL_WAIT), _LONGEST_HCCL_WAIT)
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(seconds))
    # Left to itself, gloo offers the address of the host's name, which is often 127.0.1.1.
    if device_type in _INTERFACE_VARIABLES and (name := _interface(os.getenv(_INTERFACE_VARIABLES[device_type], ""))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _interface(choice: str) -> str | None:
    """The first interface that a choice names for certain. gloo takes only whole names.

    HCCL and NCCL take a list of prefixes, of whole names after `=`, or of exclusions after `^`.
    """
    if not choice or choice.startswith("^"):
        return None
    present = [name for _, name in socket.if_nameindex()]
    for wanted in choice.removeprefix("=").split(","):
        if wanted in present:
            return wanted
        alike = [name for name in present if name.startswith(wanted)]
        if len(alike) == 1 and not choice.startswith("="):
            return alike[0]
    return None
