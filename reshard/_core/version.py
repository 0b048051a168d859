"""The version of reshard."""

VERSION = "0.1.0"
