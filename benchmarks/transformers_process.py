"""Calls a module's functions in transformers' own environment, as it needs an older tokenizers.

`make tools` creates that environment. TRANSFORMERS_PYTHON names the interpreter of another one.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[1]
TRANSFORMERS_PYTHON = Path(os.environ.get("TRANSFORMERS_PYTHON", ROOT / ".venv/transformers/bin/python"))


class TransformersProcess:
    """Each attribute calls the function of that name in `module_name`. Arguments and results are pickled."""

    def __init__(self, module_name: str) -> None:
        if not TRANSFORMERS_PYTHON.exists():
            raise FileNotFoundError(
                f"{TRANSFORMERS_PYTHON} does not exist: run `make tools`, or set TRANSFORMERS_PYTHON"
            )
        # -E keeps this environment's PYTHONPATH out.
        self._command = [TRANSFORMERS_PYTHON, "-E", "-m", __name__, module_name]
        self._start_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._process.communicate()  # closes its input, on which it exits

    def __getattr__(self, function_name: str) -> partial[Any]:
        if function_name.startswith("_"):
            raise AttributeError(function_name)
        return partial(self._call_function, function_name)

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            self._command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def _call_function(self, function_name: str, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            self._process.stdin.write(pickle.dumps((function_name, arguments, keywords)))
            self._process.stdin.flush()
            result, error_traceback = pickle.load(self._process.stdout)
        except BaseException:  # After a timeout, the next call would otherwise read this call's response.
            self._process.kill()
            self._process.communicate()
            self._start_process()
            raise
        if error_traceback:
            raise RuntimeError(f"{function_name} failed in {TRANSFORMERS_PYTHON}:\n{error_traceback}")
        return result


def serve_calls(module_name: str) -> None:
    """Serve until standard input closes. What libraries print is redirected to standard error."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek():
        function_name, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            function = getattr(importlib.import_module(module_name), function_name)
            response = pickle.dumps((function(*arguments, **keywords), None))
        except Exception:
            response = pickle.dumps((None, traceback.format_exc()))
        responses.write(response)
        responses.flush()


if __name__ == "__main__":
    serve_calls(sys.argv[1])
