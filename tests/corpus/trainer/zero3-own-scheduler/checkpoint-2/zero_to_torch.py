# A stand-in.
