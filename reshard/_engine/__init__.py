"""The one engine that moves bulk data: from nodes of the slice graph to files or to memory."""
