"""Objects that live in another process, and are used as if they were here."""

import io
import multiprocessing
import pickle
from multiprocessing.managers import BaseManager

import cloudpickle
import numpy as np


def _is_data(value):
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, np.ndarray | int | float | str | None)


class _Host:
    """Runs calls, and keeps each result that is not plain data."""

    def __init__(self):
        self._kept = {}

    def call(self, message):
        reader = pickle.Unpickler(io.BytesIO(message))
        reader.persistent_load = self._kept.__getitem__
        function, arguments = reader.load()
        result = function(*arguments)
        if _is_data(result):
            return result, None
        self._kept[id(result)] = result
        return None, id(result)


class _Manager(BaseManager):
    pass


_Manager.register("Host", _Host)


class _Writer(cloudpickle.Pickler):
    def persistent_id(self, value):
        return value._key if isinstance(value, _Remote) else None


class Process:
    """Calls from several threads run at the same time."""

    def __init__(self):
        self._manager = _Manager(ctx=multiprocessing.get_context("spawn"))
        self._manager.start()
        self._host, self._remotes = self._manager.Host(), {}

    def call(self, function, *arguments):
        _Writer(message := io.BytesIO()).dump((function, arguments))
        data, key = self._host.call(message.getvalue())
        return data if key is None else self._remotes.setdefault(key, _Remote(self, key))

    def kill(self):
        self._manager._process.kill()
        self._manager._process.join()


class _Remote:
    def __init__(self, process, key):
        vars(self).update(_process=process, _key=key)

    def __getattr__(self, name):
        return self._process.call(getattr, self, name)

    def __setattr__(self, name, value):
        self._process.call(setattr, self, name, value)

    def __call__(self, *arguments):
        return self._process.call(self, *arguments)
