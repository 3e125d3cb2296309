"""The protocols. Each translates its requests for the engine, and the results back."""
