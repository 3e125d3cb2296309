"""`hotshoe report`: conformance and timings within a time limit, each in a process that may crash or hang."""
