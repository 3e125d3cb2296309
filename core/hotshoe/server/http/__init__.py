"""HTTP itself: sockets, connections, keys, bodies and responses. Nothing here knows of models."""
