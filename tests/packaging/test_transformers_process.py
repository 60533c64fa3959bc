import pickle

import pytest

from benchmarks.transformers_process import TransformersProcess


def test_remote_error_includes_traceback():
    with TransformersProcess("math") as process:
        with pytest.raises(RuntimeError, match=r"(?s)sqrt failed.*ValueError"):
            process.sqrt(-1)
        assert process.sqrt(9) == 3


def test_interrupted_call_leaves_no_stale_response(monkeypatch):
    def raise_timeout(file):
        raise TimeoutError

    with TransformersProcess("math") as process:
        with monkeypatch.context() as patch:
            patch.setattr(pickle, "load", raise_timeout)
            with pytest.raises(TimeoutError):
                process.sqrt(4)
        assert process.sqrt(9) == 3
