"""Says which process groups a step may use."""

from typing import Any

import torch.distributed as dist

from trainhlo.aten import torch_private
from trainhlo.aten.source import refuse


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def check_group(group: Any) -> None:
    """Refuse a group, given as itself or by its name, unless it has all processes."""
    group = torch_private.group_named(group) if isinstance(group, str) else group
    if group is not None and dist.get_process_group_ranks(group) != list(range(dist.get_world_size())):
        refuse("the step communicates within a group of some processes", "Use a group of all, such as the default one.")
