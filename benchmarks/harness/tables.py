"""Markdown tables on standard output."""


def print_row(*cells):
    texts = [f"{cell:,}" if isinstance(cell, int) else cell for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|", flush=True)


def format_score(score, digits=2, show_spread=True, scale=1):
    """Format the mean of a score from `evaluate_model`, and its standard deviation if it has several values."""
    text = f"{scale * score['mean']:.{digits}f}"
    if show_spread and len(score["values"]) > 1:
        text += f" ± {scale * score['spread']:.{digits}f}"
    return text


def format_chance(score, digits=2):
    return f"{score['chance']:.{digits}f}"


def append_published_values(cells, published_values, digits=2):
    """Append each published value to its cell, in brackets. Cells beyond the last value are unchanged."""
    annotated = [f"{cell} ({value:.{digits}f})" for cell, value in zip(cells, published_values, strict=False)]
    return annotated + cells[len(annotated) :]
