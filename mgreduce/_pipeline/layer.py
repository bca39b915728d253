"""A graph layer of `Task` objects that `dask.graph_manipulation` can clone and bind."""

from collections.abc import Hashable
from typing import Any

from dask.base import clone_key
from dask.graph_manipulation import chunks
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef


class TaskLayer(MaterializedLayer):
    """Dask's own `clone` renames the keys inside tuples, and not those inside a Task."""

    def clone(self, keys: set, seed: Hashable, bind_to: Any = None) -> tuple[Layer, bool]:
        cloned, bound = {}, False
        for key, task in self.items():
            if key in keys and isinstance(task, Task):
                renamed: Any = {name: clone_key(name, seed) for name in task.dependencies & keys}
                key = clone_key(key, seed)
                task = task.substitute(renamed, key)
                if bind_to is not None and not renamed:
                    task, bound = Task(key, chunks.bind, task, TaskRef(bind_to)), True
            cloned[key] = task
        return TaskLayer(cloned), bound
