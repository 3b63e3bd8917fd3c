"""Markdown tables, and the formats of the numbers in them."""


def print_row(*cells: object) -> None:
    """Prints one line of a table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(title: str, *column_names: str) -> None:
    """Prints a heading and the first two lines of a table."""
    print(f"\n### {title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def format_rate(event_count: float, seconds: float) -> str:
    """Formats events per second, in thousands."""
    return f"{event_count / seconds / 1000:,.1f}k"


def format_ratio(ratio: float) -> str:
    """Formats a speed-up."""
    return f"{ratio:.1f}x"


def format_megabytes(byte_count: float) -> str:
    """Formats bytes as megabytes, with at least three significant digits."""
    megabytes = byte_count / 1e6
    return f"{megabytes:,.0f}" if megabytes >= 100 else f"{megabytes:.3g}"
