"""Between text and token ids. Private."""
