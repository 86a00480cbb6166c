from collections.abc import Callable
from typing import Any

def bind(owner: object, name: str, /) -> Callable[[Any, Any], None]: ...
def connect(
    tensor: type,
    graph_task_id: Callable[[], int],
    next_node_number: Callable[[], int],
    is_in_function_transform: Callable[[], bool],
    is_grad_enabled: Callable[[], bool],
    /,
) -> None: ...
