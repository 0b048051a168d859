"""Merge, convert and inspect sharded training checkpoints offline, without loading them whole."""

from reshard._api.deltas import apply_delta, create_delta
from reshard._api.jobs import average, convert, merge
from reshard._api.loading import load
from reshard._api.verification import verify
from reshard._api.weights import LazyTensor, Weights, open
from reshard._core.errors import (
    CheckpointError,
    ConversionError,
    DestinationError,
    Error,
    StoreError,
    UsageError,
    VerificationError,
)
from reshard._core.reports import DeltaReport, LoadReport, Report, VerifyReport

__all__ = [
    "CheckpointError",
    "ConversionError",
    "DeltaReport",
    "DestinationError",
    "Error",
    "LazyTensor",
    "LoadReport",
    "Report",
    "StoreError",
    "UsageError",
    "VerificationError",
    "VerifyReport",
    "Weights",
    "apply_delta",
    "average",
    "convert",
    "create_delta",
    "load",
    "merge",
    "open",
    "verify",
]
