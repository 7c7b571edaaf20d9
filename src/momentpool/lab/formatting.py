"""Formatting of counts, lists and durations for messages. Lists are truncated, so messages have a bounded length."""

from collections.abc import Callable, Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "1,200 images"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_truncated_list[T](items: Sequence[T], max_items: int = 3, format_item: Callable[[T], str] = str) -> str:
    """Join the first `max_items` items with commas, and count the rest: "a, b, c and 4 more"."""
    text = ", ".join(format_item(item) for item in items[:max_items])
    if len(items) > max_items:
        text += f" and {len(items) - max_items:,} more"
    return text


def format_item_list(header: str, items: Sequence[str], max_items: int = 10) -> str:
    """Return `header` followed by one indented line per item. A single item stays on the line of `header`."""
    lines = [header, *items[:max_items]]
    if len(items) > max_items:
        lines.append(f"and {len(items) - max_items:,} more")
    separator = " " if len(items) == 1 else "\n  "
    return separator.join(lines)


def format_skipped_warnings(names: Sequence[object], noun: str, reason: str, max_items: int = 3) -> list[str]:
    """Return a list of one warning about the skipped `names`, or an empty list if there are none."""
    if not names:
        return []
    return [f"Skipped {format_count(len(names), noun)} {reason}: {format_truncated_list(names, max_items)}."]


def format_duration(seconds: float) -> str:
    """Format a duration in the smallest of seconds, minutes and hours that gives a value below 100."""
    if seconds < 100:
        return format_count(max(1, round(seconds)), "second")
    if seconds < 100 * 60:
        return format_count(round(seconds / 60), "minute")
    return f"{seconds / 3600:.1f} hours"
