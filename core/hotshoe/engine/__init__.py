"""Requests, scheduling, memory and the step loop. Private."""
