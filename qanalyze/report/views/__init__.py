"""What each kind of result shows: `blocks(result, display)` in the module named after it."""
