"""Ranks in other processes. Local ones and Ray's differ only in how they are started."""
