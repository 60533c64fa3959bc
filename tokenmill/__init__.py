"""A job queue for constrained LLM inference: `enqueue(Job(...))`, then stream or await the answer."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenmill.protocol import (
    DoneEvent,
    ErrorCode,
    Event,
    FailedEvent,
    InvalidJob,
    Job,
    JobConflict,
    JobExpired,
    JobFailed,
    JobLost,
    JobNotFound,
    JobStatus,
    QueueFull,
    QueueUnavailable,
    ReasoningEvent,
    Result,
    TextEvent,
    TokenLogprob,
    TokenmillError,
    ToolCall,
    ToolCallEvent,
    Usage,
    WaitTimeout,
)

if TYPE_CHECKING:
    from tokenmill.api import AsyncClient, AsyncHandle, Client, FailedJob, Fleet, Handle, enqueue
else:

    def __getattr__(name: str) -> object:
        # The clients load on first use, so that `tokenmill.engine` imports where Redis's client is absent.
        if name in __all__:
            return getattr(import_module("tokenmill.api"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "Client",
    "DoneEvent",
    "ErrorCode",
    "Event",
    "FailedEvent",
    "FailedJob",
    "Fleet",
    "Handle",
    "InvalidJob",
    "Job",
    "JobConflict",
    "JobExpired",
    "JobFailed",
    "JobLost",
    "JobNotFound",
    "JobStatus",
    "QueueFull",
    "QueueUnavailable",
    "ReasoningEvent",
    "Result",
    "TextEvent",
    "TokenLogprob",
    "TokenmillError",
    "ToolCall",
    "ToolCallEvent",
    "Usage",
    "WaitTimeout",
    "enqueue",
]
