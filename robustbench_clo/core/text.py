"""Keeps control codes in users' text from reaching a terminal, a table or a figure."""


def printable(text: str) -> str:
    """Replace characters that cannot be printed with their escape sequences."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
