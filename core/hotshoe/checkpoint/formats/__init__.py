"""The built-in weight formats. They register through the same hook as anyone else's."""
