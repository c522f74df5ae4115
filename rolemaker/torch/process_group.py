"""torch.distributed's calls, each made as one call of a ``Group``.

torch passes lists that have one entry for each device of a process. There is only ever one.
"""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rolemaker.collectives.group import Group, context_of
from rolemaker.errors import ConfigError, MismatchError
from rolemaker.torch import work
from rolemaker.torch.tensors import (
    describe,
    fill,
    fill_with_sum,
    flat,
    lacks,
    op_of,
    receive_buffer,
    sparse_part,
)
from rolemaker.torch.work import Finish, Work

NAME = "rolemaker"


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, timeout: float | None) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._timeout = group, timeout
        self._name = self._description = ""
        self._queue = work.Queue()

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        x, finish = receive_buffer(tensor)
        calls = self._group.all_reduce, self._group.iall_reduce
        return self._run(calls, opts, [tensor], finish, x, op_of(opts), out=x)

    def _allreduce_sparse(self, tensor: Any, opts: Any) -> Any:
        if op_of(opts) != "sum":
            raise ConfigError("all_reduce can only sum a sparse tensor. Pass its to_dense().")
        # Members compare the call's name, so putting the dtype and shape in it checks those too.
        name = f"sparse all_reduce, {tensor.dtype} {tuple(tensor.shape)}, {tensor.sparse_dim()}-d"
        calls = self._group.all_gather, self._group.iall_gather
        finish = functools.partial(fill_with_sum, tensor)
        return self._run(calls, opts, [tensor], finish, sparse_part(tensor), name=name)

    def allreduce_coalesced(self, tensors: list[Any], opts: Any = None) -> Any:
        xs = list(map(flat, tensors))
        calls = self._group.all_reduce_many, self._group.iall_reduce_many
        finish = functools.partial(fill, tensors)
        return self._run(calls, opts, tensors, finish, xs, op_of(opts), out=xs)

    def reduce(self, tensors: list[Any], opts: Any) -> Any:
        x, finish = receive_buffer(_only(tensors))
        calls = self._group.reduce, self._group.ireduce
        return self._run(calls, opts, tensors, finish, x, op_of(opts), opts.rootRank, out=x)

    def reduce_scatter(self, outputs: list[Any], inputs: list[list[Any]], opts: Any = None) -> Any:
        output, pieces = _only(outputs), self._one_each("reduce_scatter", _only(inputs))
        if len({piece.numel() for piece in pieces}) == 1:
            return self.reduce_scatter_single(output, torch.cat(list(map(flat, pieces))), opts)
        xs, rank = [flat(piece).clone() for piece in pieces], self._group.rank

        def finish(results: list[Any]) -> None:
            self._deliver("reduce_scatter", [output], [results[rank]], rank)

        calls = self._group.all_reduce_many, self._group.iall_reduce_many
        return self._run(calls, opts, outputs, finish, xs, op_of(opts), out=xs)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        out, finish = receive_buffer(output)
        calls = self._group.reduce_scatter, self._group.ireduce_scatter
        return self._run(calls, opts, [output], finish, flat(tensor), op_of(opts), out=out)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Any], inputs: list[Any], opts: Any = None
    ) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, opts).wait()
        return work.completed(outputs)

    # Moving values

    def barrier(self, opts: Any = None) -> Any:
        return self._run((self._group.barrier, self._group.ibarrier), opts, [], None)

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        tensor, root = _only(tensors), getattr(opts, "rootRank", opts)
        x, finish = receive_buffer(tensor)
        calls = self._group.broadcast, self._group.ibroadcast
        if root == self._group.rank:  # its tensor may be one that cannot be written
            finish = None
        return self._run(calls, opts, [tensor], finish, x, root, out=x)

    def allgather(self, outputs: list[list[Any]], inputs: list[Any], opts: Any = None) -> Any:
        targets = self._one_each("all_gather", _only(outputs))
        finish = functools.partial(self._deliver, "all_gather", targets)
        calls = self._group.all_gather, self._group.iall_gather
        return self._run(calls, opts, targets, finish, flat(_only(inputs)))

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        out, finish = receive_buffer(output)
        calls = self._group.all_gather, self._group.iall_gather
        return self._run(calls, opts, [output], finish, flat(tensor), out=out)

    def all_gather_single_coalesced(
        self, outputs: list[Any], inputs: list[Any], opts: Any = None
    ) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, tensor, opts).wait()
        return work.completed(outputs)

    def gather(self, outputs: list[list[Any]], inputs: list[Any], opts: Any) -> Any:
        targets = self._one_each("gather", outputs[0]) if outputs else []
        finish = functools.partial(self._deliver, "gather", targets) if targets else None
        calls = self._group.gather, self._group.igather
        return self._run(calls, opts, targets, finish, flat(_only(inputs)), opts.rootRank)

    def scatter(self, outputs: list[Any], inputs: list[list[Any]], opts: Any) -> Any:
        out, finish = receive_buffer(_only(outputs))
        pieces = list(map(flat, inputs[0])) if inputs else None
        calls = self._group.scatter, self._group.iscatter
        return self._run(calls, opts, outputs, finish, pieces, opts.rootRank, out=out)

    def alltoall(self, outputs: list[Any], inputs: list[Any], opts: Any = None) -> Any:
        finish = functools.partial(
            self._deliver, "all_to_all", self._one_each("all_to_all", outputs)
        )
        calls = self._group.all_to_all, self._group.iall_to_all
        return self._run(calls, opts, outputs, finish, list(map(flat, inputs)))

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: list[int], rows: list[int], opts: Any = None
    ) -> Any:
        targets, pieces = self._cut(output, output_rows), self._cut(tensor, rows)
        calls = self._group.all_to_all, self._group.iall_to_all
        if output_rows or rows:
            deliver = functools.partial(self._deliver, "all_to_all_single", targets)
            return self._run(calls, opts, [output], deliver, list(map(flat, pieces)))
        out, finish = receive_buffer(output)
        return self._run(calls, opts, [output], finish, flat(tensor), out=out)

    # Messages

    def send(self, tensors: list[Any], dest: int, tag: int = 0) -> Work:
        request = self._group.isend(flat(_only(tensors)), dest, tag)
        return Work(request, tensors, None, self._timeout)

    def recv(self, tensors: list[Any], source: int, tag: int = 0) -> Work:
        out, finish = receive_buffer(_only(tensors))
        return Work(self._group.irecv(source, tag, out=out), tensors, finish, self._timeout, source)

    def recv_anysource(self, tensors: list[Any], tag: int = 0) -> Work:
        out, finish = receive_buffer(_only(tensors))
        return Work(work.ReceiveFromAnyone(self._group, tag, out), tensors, finish, self._timeout)

    # What torch otherwise keeps in its C++ backends, of which this group has none

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._queue.deliver()
        self._queue.clear()
        self._group.close()

    abort = shutdown

    def allgather_coalesced(self, *_: object) -> NoReturn:
        raise lacks("all_gather_coalesced")

    def _start_coalescing(self, *_: object) -> NoReturn:
        # torch would stay in that mode, and silently drop every later all_reduce.
        dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)  # noqa: SLF001
        raise lacks("_coalescing_manager with a device")

    # The names of these calls before torch 2.13
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _run(
        self,
        calls: tuple[Callable[..., Any], Callable[..., Any]],
        opts: Any,
        results: list[Any],
        finish: Finish | None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Make the blocking or the non-blocking one of ``calls``, as the caller asked."""
        call, start = calls
        limit = opts.timeout.total_seconds() if hasattr(opts, "timeout") else 0
        timeout = limit if limit > 0 else self._timeout
        if getattr(opts, "asyncOp", True) and work.may_be_left_pending():
            self._queue.deliver()
            request = start(*arguments, timeout=timeout, **keywords)
            return work.Collective(self._queue, request, results, finish, timeout)
        result = call(*arguments, timeout=timeout, **keywords)
        self._queue.deliver()
        if finish:
            finish(result)
        return work.completed(results)

    def _deliver(
        self, call: str, targets: Sequence[Any], values: Sequence[Any], first: int = 0
    ) -> None:
        """Copy each member's value into its output tensor. Sizes and dtypes are checked first,
        since ``copy_`` would silently convert or broadcast."""
        for member, (tensor, value) in enumerate(zip(targets, values, strict=True), first):
            if (tensor.numel(), tensor.dtype) != (value.numel(), value.dtype):
                raise MismatchError(
                    f"{self._group.name}.{call}: {self._name_of(member)} sent {describe(value)}, "
                    f"but {self._name_of(self._group.rank)} has room for {describe(tensor)}. "
                    "Pass outputs of the sizes and dtype that are sent."
                )
        fill(targets, values)

    def _one_each(self, call: str, tensors: list[Any]) -> list[Any]:
        if len(tensors) != self._group.size:
            raise MismatchError(
                f"{self._group.name}.{call}: {self._name_of(self._group.rank)} passed a list of "
                f"{len(tensors)}. Pass one tensor for each of the {self._group.size} members."
            )
        return tensors

    def _cut(self, tensor: Any, rows: list[int]) -> Sequence[Any]:
        size, total = self._group.size, len(tensor) if tensor.ndim else 0
        counts = rows or [total // size] * size
        if not tensor.ndim or len(counts) != size or sum(counts) != total or min(counts) < 0:
            raise MismatchError(
                f"{self._group.name}.all_to_all_single: {self._name_of(self._group.rank)} cannot "
                f"cut {total} rows into {rows or f'{size} equal pieces'}. Pass split sizes, one "
                f"for each of the {size} members, that add up to the rows."
            )
        pieces: Sequence[Any] = tensor.data.split(counts)
        return pieces

    def _name_of(self, member: int) -> str:
        return context_of(self._group).roster.name(self._group.members[member])


def _only(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):  # torch allows a bare tensor, as DDP's join() passes
        return tensors
    if len(tensors) != 1:
        raise lacks(f"calls with {len(tensors)} tensors for one member")
    return tensors[0]
