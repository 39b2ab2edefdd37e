"""One result, rendered as text, JSON or JUnit."""
