"""The models behind the port, and the calls that are under way on each."""
