"""Replays a task of a process pool. The pool's tasks run one by one in the script's own process, as they are given."""

import concurrent.futures
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from lastgood.system import pools
from lastgood.system.imports import when_imported

Function = Callable[..., Any]


class InlinePools:
    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self._joblib_tasks = itertools.count()  # its executor lives on from call to call
        self._initialised: list[Any] = []

    def install(self) -> None:
        def replace(module: str, kind: str, method: str, new: Function) -> None:
            def put(loaded: Any) -> None:
                original = getattr(owner := getattr(loaded, kind), method)
                setattr(owner, method, lambda *args, **kwargs: new(original, *args, **kwargs))

            when_imported(module, put)

        replace(pools.FUTURES, "ProcessPoolExecutor", "submit", self._submit)
        replace(pools.POOL, "Pool", "__init__", self._new_pool)
        replace("joblib.parallel", "Parallel", "__call__", self._call_parallel)

    def _run(self, name: str, work: Callable[[], Any]) -> Any:
        """Runs a task. The recorded one ends the replay, since the script would catch its error or go on."""
        pools.running_inline.append(name)
        try:
            return work()
        except Exception as error:
            if name == self._wanted:
                sys.excepthook(type(error), error, error.__traceback__)
            raise
        finally:
            if name == self._wanted:
                os._exit(0)
            pools.running_inline.pop()

    def _initialise(self, pool: Any) -> None:
        if pool._initializer and pool not in self._initialised:
            self._initialised.append(pool)
            pool._initializer(*pool._initargs)

    def _submit(self, _original: Function, executor: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        name, future = pools.task_name(pools.FUTURES, executor._queue_count), concurrent.futures.Future[Any]()
        executor._queue_count += 1
        self._initialise(executor)
        try:
            future.set_result(self._run(name, functools.partial(function, *args, **kwargs)))
        except Exception as error:
            future.set_exception(error)
        return future

    def _new_pool(self, original: Function, pool: Any, *args: Any, **kwargs: Any) -> None:
        original(pool, *args, **kwargs)
        if pool._wrap_exception:  # which a pool of threads does not
            pool._taskqueue = _TaskQueue(functools.partial(self._work_off, pool))

    def _work_off(self, pool: Any, tasks: Iterable[Any], set_length: Function | None) -> None:
        self._initialise(pool)
        count = 0
        for job, number, function, args, kwargs in tasks:
            name, count = pools.task_name(pools.POOL, (job, number)), count + 1
            try:
                outcome = True, self._run(name, functools.partial(function, *args, **kwargs))
            except Exception as error:
                outcome = False, error
            pool._cache[job]._set(number, outcome)
        if set_length:
            set_length(count)

    def _call_parallel(self, original: Function, parallel: Any, calls: Iterable[Any]) -> Any:
        is_loky = type(parallel._backend).__name__ == "LokyBackend" and parallel._effective_n_jobs() > 1
        if pools.running_inline or not is_loky:
            return original(parallel, calls)
        results = (
            self._run(pools.task_name(pools.JOBLIB, next(self._joblib_tasks)), functools.partial(call, *args, **kwargs))
            for call, args, kwargs in calls
        )
        return results if parallel.return_generator else list(results)


class _TaskQueue:
    def __init__(self, work_off: Function) -> None:
        self._work_off = work_off

    def put(self, item: Any) -> None:
        if item is not None:
            self._work_off(*item)
