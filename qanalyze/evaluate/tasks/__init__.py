"""Task metrics, such as accuracy, with their intervals."""
