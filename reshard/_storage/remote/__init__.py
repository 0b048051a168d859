"""The clients of object stores: what differs between them, and how a request is seen through."""
