"""The module under which the first release pickled its reports."""

from reshard._core.reports import DeltaReport, LoadReport, Report, VerifyReport

__all__ = ["DeltaReport", "LoadReport", "Report", "VerifyReport"]
